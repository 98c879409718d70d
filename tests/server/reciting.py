"""A logit processor that makes a model write what a test says."""

from sapwood.srt.sampling.custom_logit_processor import CustomLogitProcessor


class Recite(CustomLogitProcessor):
    """Wants its script, or only the rest of it if the prompt ends with reasoning that was cut."""

    def __call__(self, logits, custom_param_list):
        for row, params in zip(logits, custom_param_list, strict=True):
            request = params["__req__"]
            is_resumed = request.origin_input_ids[-len(params["cut"]) :] == params["cut"]
            script = params["rest" if is_resumed else "script"]
            row[script[min(len(request.output_ids), len(script) - 1)]] += 1000
        return logits
