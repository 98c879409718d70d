"""Answers a question from a folder of documents, with LangChain and one server of three models.

sapwood serve HuggingFaceTB/SmolLM2-135M-Instruct sentence-transformers/all-MiniLM-L6-v2 \
    cross-encoder/ms-marco-MiniLM-L6-v2
pip install langchain-openai langchain-text-splitters
python examples/rag.py docs "Which port does the server listen on?"
"""

import argparse
from pathlib import Path

import httpx
from langchain_core.documents import Document
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import ChatOpenAI, OpenAIEmbeddings
from langchain_text_splitters import RecursiveCharacterTextSplitter

PROMPT = ChatPromptTemplate(
    [("user", "{notes}\n\nAnswer briefly, from the notes above. {question}")]
)
NUM_FOUND, NUM_KEPT = 20, 2


def read_passages(folder):
    documents = [
        Document(path.read_text("utf-8", "replace"), metadata={"source": str(path)})
        for path in sorted(Path(folder).rglob("*"))
        if path.suffix.lower() in (".md", ".txt") and path.is_file()
    ]
    splitter = RecursiveCharacterTextSplitter(chunk_size=500, chunk_overlap=50)
    if not (passages := splitter.split_documents(documents)):
        raise SystemExit(f"{folder} is not a folder with text in .md or .txt files")
    return passages


def main(folder, question, url, key="none"):
    server = httpx.Client(base_url=url, headers={"Authorization": f"Bearer {key}"}, timeout=600)
    cards = server.get("/v1/models").raise_for_status().json()["data"]
    models = {card["task"]: card["id"] for card in reversed(cards)}  # the first for each task
    access = {"base_url": f"{url}/v1", "api_key": key}

    embedder = OpenAIEmbeddings(
        model=models["embed"],
        check_embedding_ctx_length=False,  # or it would send the token ids of OpenAI's models
        model_kwargs={"extra_body": {"truncate": True}},
        **access,
    )
    store = InMemoryVectorStore.from_documents(read_passages(folder), embedder)
    found = store.similarity_search(question, k=NUM_FOUND)

    texts = [passage.page_content for passage in found]
    asked = {"model": models["rerank"], "query": question, "documents": texts, "top_n": NUM_KEPT}
    reply = server.post("/rerank", json=asked | {"truncate": True}).raise_for_status()
    kept = [found[each["index"]] for each in reply.json()["results"]]

    writer = ChatOpenAI(model=models["generate"], temperature=0, max_tokens=96, **access)
    notes = "\n\n".join(passage.page_content for passage in reversed(kept))  # the best one last
    answer = (PROMPT | writer | StrOutputParser()).invoke({"notes": notes, "question": question})
    return answer, list(dict.fromkeys(passage.metadata["source"] for passage in kept))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", help="Of .md and .txt files.")
    parser.add_argument("question")
    parser.add_argument("--url", default="http://127.0.0.1:30000")
    parser.add_argument("--key", default="none", help="The server's API key.")
    answer, sources = main(**vars(parser.parse_args()))
    print(answer, "", *(f"From {source}" for source in sources), sep="\n")
