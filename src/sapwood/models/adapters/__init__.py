"""LoRA adapters: PEFT's folders, and the slots on the device that they are copied into."""
