"""What the tests ask of a server of several models."""


def cards(server):
    return {each["id"]: each for each in server.http.get("/v1/models").json()["data"]}


def state(server, name):
    return cards(server)[name]["state"]


def metric(server, name, model):
    start = f'sglang:{name}{{model_name="{model}"}} '
    return float(server.http.get("/metrics").text.partition(start)[2].partition("\n")[0])


def body_for(name, num_tokens=4, **more):
    params = {"temperature": 0, "max_new_tokens": num_tokens, "ignore_eos": True}
    return {"model": name, "input_ids": [*range(5, 105)], "sampling_params": params} | more


def generate(server, name, **more):
    return server.post("/generate", **body_for(name, **more))
