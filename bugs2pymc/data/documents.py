"""Selection of one model, with its data and initial values, from a document or an R script."""

from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass, replace

from bugs2pymc.data import runjags
from bugs2pymc.data.entries import EntrySet, flatten_entries, get_entry_keys
from bugs2pymc.data.model_search import MODEL_START_REGEX, Block, ModelLocation, extract_spans, find_plain_models
from bugs2pymc.data.r_scripts import ScriptModel, find_r_chunks, find_script_models
from bugs2pymc.data.roles import classify_sections, group_data_versions
from bugs2pymc.data.sections import Section, read_sections
from bugs2pymc.errors import MAX_QUOTED_CHARACTERS, BugsError, Source, Span, make_error
from bugs2pymc.syntax import parse_program
from bugs2pymc.syntax.tree import Program
from bugs2pymc.syntax.walk import find_referenced_names

# Heuristic: a list of choices fits one screen.
MAX_LISTED_CHOICES = 30


@dataclass(frozen=True, slots=True)
class EmbeddedValues:
    data: list[EntrySet]
    inits: list[EntrySet]
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Document:
    """One model of a file, which keeps the file's line numbers, and the values and runjags tags that belong to it."""

    model: Source
    sections: tuple[Section, ...] = ()
    monitors: tuple[Span, ...] = ()
    required_data: tuple[Span, ...] = ()  # the names in `#data#` comments
    neighbours: tuple[ModelLocation, ...] = ()  # the file's other models, in the order in which they lend their data
    is_from_script: bool = False
    choice_prefix: str = ""  # precedes a data version's number in `--model`
    data_choice: str = ""

    def read_values(self, program: Program, explicit_data: Sequence[EntrySet] = ()) -> EmbeddedValues:
        """Return the file's data and inits for `program`, without the data that `explicit_data` redefines."""
        model_names = find_referenced_names(program)
        has_data_files = any(not entry_set.overrides_earlier for entry_set in explicit_data)
        data, inits = classify_sections(self.sections, program, has_data_files)
        is_borrowed = not data and not has_data_files
        if is_borrowed:
            data = _borrow_data(self.neighbours, model_names)
        overridden_keys = get_entry_keys(explicit_data, model_names)
        data = [_remove_entries(section, overridden_keys, model_names) for section in data]
        data = self._select_data_version(group_data_versions(data, model_names))
        note = ""
        if data and is_borrowed:
            note = f"this model has no data of its own, so it uses those on line {data[0].span.line}"
        elif self.is_from_script and not data and not explicit_data:
            note = "the model has no data: the other statements of an R script are not run, so give them with --data"
        data_sets, init_sets = ([section.entry_set for section in sections] for sections in (data, inits))
        return EmbeddedValues(data_sets, init_sets, (note,) if note else ())

    def _select_data_version(self, versions: list[list[Section]]) -> list[Section]:
        if len(versions) == 1 and self.data_choice in ("", "1"):
            return versions[0]
        if len(versions) == 1:
            raise make_error("bad-option", f"there is no version {self.data_choice} of the data: there is only one")
        choices = [(version[0].variable_name or version[0].heading, version[0].span) for version in versions]
        return versions[_select_choice("version of the data", choices, self.data_choice, self.choice_prefix)]


def split_document(source: Source, choice: str = "") -> Document:
    """Locate the model `choice` in `source`. If no model is recognized, return all the text for the parser."""
    models: Sequence[ModelLocation | ScriptModel] = (
        [] if MODEL_START_REGEX.match(source.text) else find_script_models(source)
    ) or find_plain_models(source)
    if not models:
        return Document(source)
    names = [model.name for model in models]
    model_choice, _, data_choice = (choice, "", "") if choice in names else choice.partition(":")
    if len(models) == 1 and not data_choice and model_choice not in names:
        model_choice, data_choice = "", model_choice
    index = 0
    if len(models) > 1 or model_choice:
        index = _select_choice("model", [(model.name, model.span) for model in models], model_choice)
    document = _extract_document(models, index)
    return replace(document, choice_prefix=f"{index + 1}:" * (len(models) > 1), data_choice=data_choice)


def _select_choice(noun: str, choices: list[tuple[str, Span]], choice: str, prefix: str = "") -> int:
    """Return the index of the item of `choices`, which are names and locations, that `choice` names or numbers."""
    indices = [index for index, (name, _) in enumerate(choices) if choice and choice in (name, str(index + 1))]
    if len(indices) == 1:
        return indices[0]
    lines = [
        f"\n  {prefix}{number}  line {_get_first_line_span(span).line}  {name[:MAX_QUOTED_CHARACTERS]}".rstrip()
        for number, (name, span) in enumerate(choices[:MAX_LISTED_CHOICES], 1)
    ]
    if len(choices) > MAX_LISTED_CHOICES:
        lines.append(f"\n  and {len(choices) - MAX_LISTED_CHOICES} more")
    message = f"this file holds more than one {noun}"
    if choice:
        message = f"this file has {'more than one' if indices else 'no'} {noun} called {choice}"
    raise make_error(
        "several-models",
        message,
        None if choice else _get_first_line_span(choices[1][1]),
        note="the choices are" + "".join(lines),
        help=f"pick one by its number or name, as in --model {prefix}1 (select_model() in Python)",
    )


def _get_first_line_span(span: Span) -> Span:
    """Return the first line of `span` that has code."""
    offset = span.start
    for line in span.text.split("\n"):
        if line.strip() and not line.lstrip().startswith("#"):
            return Span(span.source, offset + len(line) - len(line.lstrip()), offset + len(line))
        offset += len(line) + 1
    return span


def _extract_document(models: Sequence[ModelLocation | ScriptModel], index: int) -> Document:
    model = models[index]
    if isinstance(model, ScriptModel):
        source = model.extract_source()
        # A string can be an entire runjags file.
        locations = find_plain_models(source) if model.is_string else []
        location = locations[0] if locations else ModelLocation(Span(source, 0, len(source.text)))
        return replace(_read_location(location), is_from_script=True)
    if any(find_r_chunks(model.span.source)):  # the lists in R chunks need R to run
        return replace(_read_location(ModelLocation(model.span)), is_from_script=True)
    locations = _assign_regions([location for location in models if isinstance(location, ModelLocation)])
    document = _read_location(locations[index])
    return replace(document, neighbours=(*locations[:index][::-1], *locations[index + 1 :]))


def _assign_regions(locations: list[ModelLocation]) -> list[ModelLocation]:
    """Give the text between two models to the first, unless the file lists values above its models only."""
    if len(locations) > 1 and _has_values(locations[0].before) and not _has_values(locations[-1].after):
        return [replace(location, after=()) for location in locations]
    return [locations[0], *(replace(location, before=()) for location in locations[1:])]


def _has_values(parts: Iterable[Span | Block]) -> bool:
    try:
        return any(
            isinstance(part, Block) or read_sections(part.source, part.start, part.end, allow_prose=True)
            for part in parts
        )
    except BugsError:
        return True


def _read_location(location: ModelLocation) -> Document:
    model_spans, text_spans = [location.span], [location.span]
    sections: list[Section] = []
    monitors: list[Span] = []
    for part in (*location.before, *location.after):
        text_spans.append(part if isinstance(part, Span) else part.span)
        if isinstance(part, Span):
            sections += read_sections(part.source, part.start, part.end, allow_prose=True)
        elif part.keyword.startswith("monitor"):
            monitors += runjags.split_names(part.body)
        elif (block_sections := runjags.read_block(part)) is None:
            model_spans.append(part.span)
        else:
            sections += block_sections
    return Document(
        extract_spans(sorted(model_spans, key=lambda span: span.start)),
        tuple(sections),
        (*runjags.find_tagged_names("monitors?", text_spans), *monitors),
        tuple(runjags.find_tagged_names("data", text_spans)),
    )


def _borrow_data(neighbours: Iterable[ModelLocation], model_names: Set[str]) -> list[Section]:
    """Return the data of the first of `neighbours` that has some for `model_names`."""
    for location in neighbours:
        if not _has_values((*location.before, *location.after)):
            continue
        document = _read_location(location)
        data, _ = classify_sections(document.sections, parse_program(document.model), has_other_data=False)
        if any(name in model_names for name, _ in get_entry_keys((s.entry_set for s in data), model_names)):
            return data
    return []


def _remove_entries(section: Section, keys: Set[tuple[str, tuple[int, ...]]], model_names: Set[str]) -> Section:
    entries = flatten_entries(section.entry_set.entries, model_names)
    kept_entries = tuple(entry for entry in entries if (entry.name, entry.column_indices) not in keys)
    return replace(section, entry_set=replace(section.entry_set, entries=kept_entries))
