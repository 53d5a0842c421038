"""`kneron-mdl combine`."""

from pathlib import Path

import click

from kneron_mdl import parser
from kneron_mdl._support.files import write_atomically
from kneron_mdl._support.notices import printable
from kneron_mdl.cli._common import NUMBER, PATH, output_option
from kneron_mdl.parser.combining import ModelKey


def _key(text: str) -> ModelKey:
    position, colon, model_id = text.rpartition(":")
    number = NUMBER.convert(model_id, None, None)
    return (NUMBER.convert(position, None, None) - 1, number) if colon else number


def _renumbering(texts: tuple[str, ...]) -> dict[ModelKey, int]:
    new_ids = {}
    for text in texts:
        old, equals, new = text.partition("=")
        if not equals or _key(old) in new_ids:
            problem = "names a model again" if equals else "is not of the form OLD=NEW"
            raise click.BadParameter(f"{text!r} {problem}", param_hint="--renumber")
        new_ids[_key(old)] = NUMBER.convert(new, None, None)
    return new_ids


@click.command("combine")
@click.argument("files", type=PATH, nargs=-1, required=True)
@output_option("out", "The NEF to write.", required=True)
@click.option("--model", "pick", multiple=True, metavar="ID", help="Keep only these models.")
@click.option("--renumber", multiple=True, metavar="OLD=NEW", help="Give a model another id.")
def command(
    files: tuple[Path, ...], out: Path, pick: tuple[str, ...], renumber: tuple[str, ...]
) -> None:
    """Merge the models of FILES into one NEF, split some out, or change their ids.

    --model and --renumber may be repeated. Where files share an id, write 2:18 for model 18 of
    the second file.
    """
    data = parser.combine(files, [_key(text) for text in pick] or None, _renumbering(renumber))
    ids = ", ".join(str(model.id) for model in parser.load(data).models)
    write_atomically(out, data, files)
    click.echo(f"Wrote {printable(out)}: {len(data)} bytes, model ids {ids}")
