"""`kneron-mdl combine`."""

from pathlib import Path

import click

from kneron_mdl import parser
from kneron_mdl._support.notices import printable
from kneron_mdl.cli._common import NUMBER, PATH, output_option
from kneron_mdl.data.description import read_descriptions, write_described
from kneron_mdl.parser.combining import ModelKey, combined_ids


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
    the second file. The models' descriptions in NAME.nef.json go along.
    """
    choice = [_key(text) for text in pick] or None, _renumbering(renumber)
    nefs, described = list(map(parser.load, files)), list(map(read_descriptions, files))
    data = parser.combine(nefs, *choice)
    descriptions = {
        new_id: described[position][old_id]
        for (position, old_id), new_id in combined_ids(nefs, *choice).items()
        if old_id in described[position]
    }
    ids = ", ".join(str(model.id) for model in parser.load(data).models)
    write_described(out, data, descriptions, files)
    click.echo(f"Wrote {printable(out)}: {len(data)} bytes, model ids {ids}")
