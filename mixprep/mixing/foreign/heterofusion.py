"""HeteroFusion's main and replay sources, which are named in a LLaMA-Factory file."""

import posixpath

from mixprep.errors import suggest
from mixprep.mixing.dataset_info import INFO_FILE
from mixprep.mixing.foreign.translation import Keys, Translation, required, without_nulls
from mixprep.mixing.node import Node
from mixprep.progress import log


def from_data_global(root: Node, translation: Translation) -> Keys:
    top = translation.open(root)
    data = translation.open(top.pop("data_global"))
    folder = translation.locate(data.pop("dataset_dir").text() if "dataset_dir" in data else "data")
    common: Keys = {"dataset_info": posixpath.join(folder, INFO_FILE)}
    if translation.options.tokenizer:
        common |= {"max_length": data.pop("cutoff_len", 1024), "overlong": "truncate"}
        if "template" in data:
            log.warning(
                f"template {data['template'].text()!r} is a LLaMA-Factory name. The tokenizer's own chat "
                "template is used instead: check it with `mixprep inspect --row 0`."
            )
    datasets = top.pop("datasets") if "datasets" in top else _task(required(root, top, "tasks"), translation)
    sources = []
    for item in datasets.items():
        entry = translation.open(item)
        name, kind = required(item, entry, "name"), entry.pop("type", None)
        replay = None if kind and kind.word() == "main" else entry.pop("ratio", 0.1)
        sources.append(item.wrap(without_nulls({"name": name, "replay": replay} | common)))
    if all("replay" in source.value for source in sources):
        datasets.fail("there is no main source. Give one of them type: main.")
    return {"unshared_columns": "fill", "sources": sources}


def _task(node: Node, translation: Translation) -> Node:
    """The `datasets` of the task that the options choose."""
    tasks = {}
    for number, task in enumerate(node.items()):
        tasks[task.entries()["task_name"].text() if "task_name" in task.entries() else f"Task_{number}"] = (
            task
        )
    chosen = translation.options.task or (next(iter(tasks)) if len(tasks) == 1 else None)
    if chosen is None:
        node.fail(f"each task is a mixture of its own. Name one with --task. {suggest('', tasks)}")
    if chosen not in tasks:
        node.fail(f"there is no task {chosen!r}. {suggest(chosen, tasks)}")
    entries = translation.open(tasks[chosen])
    entries.pop("task_name", None)
    return required(tasks[chosen], entries, "datasets")
