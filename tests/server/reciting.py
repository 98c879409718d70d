"""A logit processor that makes a model write what a test says."""

from sapwood.srt.sampling.custom_logit_processor import CustomLogitProcessor


class Recite(CustomLogitProcessor):
    """Wants its script, and goes on with the rest of it if its reasoning is cut."""

    def __call__(self, logits, custom_param_list):
        for row, params in zip(logits, custom_param_list, strict=True):
            request = params["__req__"]
            script, written = params["script"], list(request.output_ids)
            if (closing := params["closing"]) in written:
                script, written = script[script.index(closing) :], written[written.index(closing) :]
            row[script[min(len(written), len(script) - 1)]] += 1000
        return logits
