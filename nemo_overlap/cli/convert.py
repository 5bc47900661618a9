"""The sub-commands `import` and `export`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from nemo_overlap.conversion.process import become_one_emulated_rank, new_folder
from nemo_overlap.plan.findings import JobError, error
from nemo_overlap.recipes.huggingface import recipe_for_model


def add_import_arguments(command: ArgumentParser) -> None:
    command.add_argument("model", help="a folder with config.json, weights and tokenizer, or a name on the hub")
    command.add_argument("folder", type=Path, help="the checkpoint to write; it must be new or empty")


def add_export_arguments(command: ArgumentParser) -> None:
    command.add_argument("checkpoint", type=Path, help="one of a run's checkpoints, or what `import` wrote")
    command.add_argument("folder", type=Path, help="the model to write; it must be new or empty")


def import_model(arguments: Namespace) -> int:
    """Turn Hugging Face weights into a checkpoint for restore_from. Needs NeMo, but no GPU."""
    model, folder = arguments.model.removeprefix("hf://"), arguments.folder.absolute()
    recipe = recipe_for_model(model)
    source = str(Path(model).parent) if Path(model).is_file() else model
    with new_folder(folder) as unfinished:
        become_one_emulated_rank()
        from nemo_overlap.conversion.to_nemo import import_weights

        import_weights(recipe, source, unfinished)
    print(f"The checkpoint is in {folder}. To train it, give hf_model_perf model={model} restore_from={folder}")
    return 0


def export_model(arguments: Namespace) -> int:
    """Turn a checkpoint into a folder that transformers loads. Needs NeMo, but no GPU."""
    checkpoint, folder = arguments.checkpoint.absolute(), arguments.folder.absolute()
    if not (checkpoint / "context" / "io.json").is_file():
        message = f"{checkpoint} has no context/io.json. Give one checkpoint, such as DIR/NAME/checkpoints/step=100."
        raise JobError(error("bad-file", message))
    with new_folder(folder) as unfinished:
        become_one_emulated_rank()
        from nemo_overlap.conversion.to_huggingface import export_weights

        export_weights(checkpoint, unfinished)
    print(f"The model is in {folder}")
    return 0
