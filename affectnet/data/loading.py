"""Loading of a corpus from the user's files. It loads no model and extracts no feature."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from functools import partial
from itertools import combinations

import numpy as np
import pandas as pd

from affectnet.data.corpus import Corpus
from affectnet.data.labels.raters import ANNOTATOR_COLUMN, ANONYMOUS_RATER_PREFIX, RATER_COLUMN, read_ratings_table
from affectnet.data.labels.reader import TargetSource, TargetValues, concatenate_votes, read_target
from affectnet.data.labels.scales import find_corpus_column_mismatches, find_end_codes
from affectnet.data.labels.votes import compute_soft_labels
from affectnet.data.leakage.speakers import find_placeholder_speakers, summarize_placeholder_speakers
from affectnet.data.settings import DataSettings
from affectnet.data.targets import Target
from affectnet.derive import Conllu
from affectnet.errors import ValidationIssue, format_list, raise_for_issues, suggest_choice
from affectnet.features import Context, FeatureTable, FrameTable
from affectnet.features.frame_table import get_frame_columns
from affectnet.features.pipeline.inputs import PipelineInputs, concatenate_inputs, read_inputs
from affectnet.features.turns import get_dialogue_features
from affectnet.io.cache import Cache
from affectnet.io.dialogues import get_dialogue_names, summarize_dialogues
from affectnet.io.joined_manifest import JOINED_MANIFEST_PATH, get_prefixed_ids, is_same_file, join_manifests
from affectnet.io.manifest import Manifest, read_manifest
from affectnet.io.tables.cells import is_missing
from affectnet.runs.notes import Note, NoteCode

# By corpus name. A single unnamed manifest has the name "".
type Manifests = dict[str, Manifest]
# By target name, and then by corpus name.
type Labels = dict[str, dict[str, TargetValues]]


def load_corpus(
    settings: DataSettings, cache: Cache, test_rows_only: bool = False
) -> tuple[Corpus, list[ValidationIssue]]:
    """Read the manifests, labels and feature inputs.

    Args:
        settings: The data settings.
        cache: The cache of audio metadata.
        test_rows_only: Whether to keep only the test rows, if there are any.

    Returns:
        The corpus as far as it is readable, and all issues that were found in it.
    """
    issues: list[ValidationIssue] = []
    manifests, ratings = _read_manifests(settings, issues)
    notes: list[Note | str] = list(_summarize_manifests(manifests, ratings, settings))
    placeholder_speakers = _find_placeholder_speakers(manifests, settings)
    if test_rows_only and any("test" in manifest.splits for manifest in manifests.values()):
        manifests = _select_rows(manifests, {name: manifest.splits == "test" for name, manifest in manifests.items()})
    corpus = _read_rows(manifests, ratings, settings, cache, issues)

    skipped_issues = list(dict.fromkeys(issue for issue in issues if issue.skippable))
    if settings.skip_bad_rows and skipped_issues:
        issues = [issue for issue in issues if not issue.skippable]
        manifests = _drop_invalid_rows(manifests, skipped_issues)
        corpus = _read_rows(manifests, ratings, settings, cache, issues)
        corpus.notes.extend(Note(f"Skipped {issue}.", NoteCode.SKIPPED_ROW) for issue in skipped_issues)
    if placeholder_speakers:
        corpus = replace(corpus, manifest=replace(corpus.manifest, placeholder_speakers=placeholder_speakers))
        notes += summarize_placeholder_speakers(corpus.manifest)
    corpus = replace(corpus, notes=notes + corpus.notes)
    if not issues:  # Unreadable ratings or features would mislead these checks.
        issues += list(find_corpus_column_mismatches(corpus)) or find_end_codes(corpus, settings)
    return corpus, issues


def _read_manifests(settings: DataSettings, issues: list[ValidationIssue]) -> tuple[Manifests, Manifests]:
    """Read the tables of all corpora, and append what is wrong with them to ``issues``.

    Returns:
        The manifests that have rows in use, and the ratings tables of the corpora that have one.
    """
    all_manifests: Manifests = {}
    ratings: Manifests = {}
    for name, corpus in settings.corpora.items():
        manifest, is_long_format = _read_corpus_manifest(name, settings, issues)
        if is_long_format:
            ratings[name] = manifest
            manifest = manifest.select_rows(~manifest.get_strings("id").duplicated().to_numpy())
        all_manifests[name] = manifest.with_column("split", "test") if corpus.test_only else manifest

    manifests = {name: manifest for name, manifest in all_manifests.items() if not manifest.frame.empty}
    if not manifests:
        path = all_manifests[""].path if "" in all_manifests else JOINED_MANIFEST_PATH
        no_rows = ValidationIssue(path, None, "no row meets data.where", "change its conditions.")
        raise_for_issues([*issues, *_check_filter_values(all_manifests), no_rows])
    for name, manifest in manifests.items():
        source = settings.corpora[name].ratings
        if source and settings.target_kinds and name not in ratings:
            sharing_corpora = [key for key in manifests if key != name and settings.corpora[key].ratings == source]
            other_ids = {row_id for key in sharing_corpora for row_id in manifests[key].ids}
            ratings[name] = read_ratings_table(source, manifest, name, other_ids, list(settings.target_kinds), issues)
    issues += _check_filter_values(all_manifests)
    issues += _check_column_keys(all_manifests, ratings, settings)
    issues += _check_shared_rows(manifests)
    issues += _check_vote_targets(manifests, settings)

    if any("dev" in manifest.splits or "test" in manifest.splits for manifest in manifests.values()):
        for name, manifest in manifests.items():
            if name and not any(manifest.splits):  # Beside corpora with a split, those without one are for training.
                manifests[name] = manifest.with_column("split", "train")
    if len(manifests) > 1:
        ids = np.concatenate([manifest.ids for manifest in manifests.values()])
        if len(set(ids)) < len(ids):
            manifests = {name: replace(manifest, has_id_collisions=True) for name, manifest in manifests.items()}
    return manifests, ratings


def _read_corpus_manifest(name: str, settings: DataSettings, issues: list[ValidationIssue]) -> tuple[Manifest, bool]:
    """Return the manifest of the corpus ``name``, and whether it has one row for each rating."""
    corpus, targets = settings.corpora[name], settings.target_kinds
    read_table = partial(
        read_manifest,
        corpus.manifest,
        [*targets, *corpus.annotation_columns, *settings.pipeline_config.input_columns, *settings.numeric_columns],
        options=corpus.manifest_options,
        corpus=name,
        optional_columns=[RATER_COLUMN, *targets] if corpus.ratings else [],
    )
    table_issues: list[ValidationIssue] = []
    is_long_format = corpus.is_long_format
    manifest = read_table(table_issues, is_long_format=is_long_format)
    if not corpus.ratings and _has_multiple_annotations(manifest):
        table_issues, is_long_format = [], True
        manifest = read_table(table_issues, is_long_format=True)
    issues += table_issues
    return manifest, is_long_format


def _has_multiple_annotations(manifest: Manifest) -> bool:
    """Return whether ``manifest`` is a Label Studio export in which a task has several rows, one per annotation."""
    if not (manifest.has_column("annotation_id") and manifest.has_column(ANNOTATOR_COLUMN)):
        return False
    ids, annotation_ids = manifest.get_strings("id"), manifest.get_strings("annotation_id")
    # A task without an annotation has one row, with an empty annotation_id.
    return bool(ids.duplicated().any() and (ids != "").all() and annotation_ids[annotation_ids != ""].is_unique)


def _summarize_manifests(manifests: Manifests, ratings: Manifests, settings: DataSettings) -> Iterator[str]:
    """Yield notes on the corpora, columns and ratings that are not used, and on ambiguous speaker labels."""
    if unused_corpora := [name for name in settings.corpora if name not in manifests]:
        yield f"No row of {', '.join(unused_corpora)} is in use."
    if 0 < sum(manifest.has_column("fold") for manifest in manifests.values()) < len(manifests):
        yield "The fold column is not used, as only some of the corpora have one."
    speakers_by_file = {
        (manifest.path, speaker)
        for manifest in manifests.values()
        if manifest.speakers is not None
        for speaker in manifest.speakers
    }
    file_counts = Counter(speaker for _, speaker in speakers_by_file if speaker)
    if shared_count := sum(count > 1 for count in file_counts.values()):
        yield f"{shared_count} speaker labels occur in several manifests, and are treated as different people."
    vote_targets = {target for corpus in settings.corpora.values() for target in corpus.votes}
    unused_votes = vote_targets - {target.casefold() for target in settings.target_kinds}
    if settings.target_kinds and unused_votes:
        yield f"data.votes is not used for {', '.join(sorted(unused_votes))}, which data.targets does not list."
    for name, table in ratings.items():
        if is_same_file(table, manifests.get(name, table)) and not settings.corpora[name].ratings:
            yield f"{table.path} has {len(table.ids)} annotations of {len(set(table.ids))} tasks, read as raters."
        if not any(map(table.has_column, settings.target_kinds)):
            yield f"{table.path} is not used, as it has no column for any of the targets."
        elif unused_count := (table.ids == "").sum():
            scope = f" of {name}" if name else ""
            yield f"{unused_count} of the {len(table.ids)} rows in {table.path} rate no row in use{scope}."


def _check_filter_values(manifests: Manifests) -> Iterator[ValidationIssue]:
    """Yield an issue for each value in ``data.where`` that no corpus with that condition has, as a typo would."""
    hint = "correct data.where. YAML needs yes, no, on and off in quotes."
    for manifest in manifests.values():
        for (column, value), suggestion in manifest.unmatched_filter_values.items():
            condition = manifest.options.where[column]
            filtered = (other for other in manifests.values() if other.options.where.get(column) == condition)
            if all((column, value) in other.unmatched_filter_values for other in filtered):
                yield ValidationIssue(manifest.path, None, f"no row's {column} is {value!r} ({suggestion})", hint)


def _check_column_keys(manifests: Manifests, ratings: Manifests, settings: DataSettings) -> Iterator[ValidationIssue]:
    """Yield an issue for each key of ``data.relabel`` or ``data.scales`` that is not a column of any table."""
    tables = [*manifests.values(), *ratings.values()]
    # A target that is aggregated from raters or votes needs no column.
    aggregated = {name.casefold() for corpus in settings.corpora.values() for name in (*corpus.raters, *corpus.votes)}
    for name, corpus in settings.corpora.items():
        if corpus.ratings and name not in ratings:  # The columns of an unread ratings table are unknown.
            continue
        for key, columns in (("relabel", corpus.manifest_options.relabel), ("scales", corpus.scales)):
            for column in columns:
                if column.casefold() not in aggregated and not any(table.has_column(column) for table in tables):
                    message = f"no column {column!r} ({suggest_choice(column, manifests[name].frame.columns)})"
                    yield ValidationIssue(manifests[name].path, None, message, f"correct its name in data.{key}.")


def _check_shared_rows(manifests: Manifests) -> Iterator[ValidationIssue]:
    """Yield an issue for each pair of corpora that select the same rows of one file."""
    for (first_name, first), (second_name, second) in combinations(manifests.items(), 2):
        if is_same_file(first, second) and (shared_rows := first.frame.index.intersection(second.frame.index)).size:
            message = f"it is in both {first_name} and {second_name} (shared rows: {shared_rows.size})"
            hint = "give each entry of data.manifest a where condition that separates them."
            yield ValidationIssue(first.path, int(shared_rows[0]), message, hint)


def _check_vote_targets(manifests: Manifests, settings: DataSettings) -> Iterator[ValidationIssue]:
    """Yield an issue for each key of ``data.votes`` that is not a target, but resembles a target without votes."""
    targets = [target.casefold() for target in settings.target_kinds]
    for name, manifest in manifests.items():
        votes = settings.corpora[name].votes
        targets_without_votes = [target for target in targets if target not in votes]
        for key in votes:
            if key in targets or manifest.has_column(key):
                continue
            for target in get_close_matches(key, targets_without_votes, n=1, cutoff=0.8):
                message = f"data.votes names {key!r}, which is not a target (did you mean {target!r}?)"
                yield ValidationIssue(manifest.path, None, message, "correct its name in data.votes.")


def _find_placeholder_speakers(manifests: Manifests, settings: DataSettings) -> frozenset[str]:
    """Return the placeholder speakers, or none if there are no targets or the speaker column is trusted."""
    if not settings.target_kinds or "speaker" in map(str.casefold, settings.trusted_columns):
        return frozenset()
    reads_audio = settings.pipeline_config.input_columns.get("audio") == "audio"
    return find_placeholder_speakers(manifests.get("") or join_manifests(manifests), reads_audio)


def _select_rows(manifests: Manifests, masks: Mapping[str, np.ndarray]) -> Manifests:
    """Apply a row mask to each manifest, and drop the manifests that become empty."""
    return {name: manifest.select_rows(masks[name]) for name, manifest in manifests.items() if masks[name].any()}


def _drop_invalid_rows(manifests: Manifests, issues: Sequence[ValidationIssue]) -> Manifests:
    """Drop the rows that ``issues`` refer to, and raise them if no row remains."""
    invalid_rows = {(issue.file, issue.row) for issue in issues}
    masks = {
        name: np.array([(manifest.path, row) not in invalid_rows for row in manifest.row_numbers])
        for name, manifest in manifests.items()
    }
    remaining = _select_rows(manifests, masks)
    if not remaining:
        raise_for_issues(issues)
    return remaining


def _read_rows(
    manifests: Manifests, ratings: Manifests, settings: DataSettings, cache: Cache, issues: list[ValidationIssue]
) -> Corpus:
    """Read the labels and the feature inputs of ``manifests``, and append what is wrong with them to ``issues``."""
    targets, labels = _read_labels(manifests, ratings, settings, issues)
    notes: list[Note | str] = [
        note for by_corpus in labels.values() for corpus_labels in by_corpus.values() for note in corpus_labels.notes
    ]
    notes += _summarize_other_labels(labels)
    manifests, labels, context_row_count = _drop_other_labels(manifests, labels, settings)
    if settings.target_kinds:
        for corpus_manifest in manifests.values():
            issues += _check_split_columns(corpus_manifest)
    inputs = _read_inputs(manifests, settings, cache, issues)

    manifest = manifests.get("") or join_manifests(manifests)
    values = {
        name: np.concatenate([corpus_labels.values for corpus_labels in by_corpus.values()])
        for name, by_corpus in labels.items()
    }
    raters = {name: _concatenate_raters(by_corpus) for name, by_corpus in labels.items()}
    votes = {
        target.name: concatenate_votes(target, labels[target.name].values()) for target in targets if target.classes
    }
    votes = {name: counts for name, counts in votes.items() if counts.any()}
    soft_labels = compute_soft_labels(targets, values, votes, manifest, issues) if settings.soft_labels else {}

    if context_row_count:
        notes.append(f"{context_row_count} of the rows that are left out still serve as context.")
    if not issues:
        notes += _summarize_missing_labels(labels, soft_labels, context_row_count)
    notes += _summarize_class_counts(targets, labels)
    notes += inputs.notes
    issues += _check_contexts(manifest, inputs, settings)
    issues += _check_frame_tables(manifest, inputs, settings)
    return Corpus(manifest, tuple(targets), values, raters, inputs, notes, soft_labels, votes, settings.vote_columns)


def _read_labels(
    manifests: Manifests, ratings: Manifests, settings: DataSettings, issues: list[ValidationIssue]
) -> tuple[list[Target], Labels]:
    targets: list[Target] = []
    labels: Labels = {}
    for name in settings.target_kinds:
        sources = {
            corpus: TargetSource.from_manifest(name, manifest, settings.corpora[corpus], ratings.get(corpus), issues)
            for corpus, manifest in manifests.items()
        }
        target, labels[name] = read_target(name, sources, settings, issues)
        targets.append(target)
    return targets, labels


def _drop_other_labels(manifests: Manifests, labels: Labels, settings: DataSettings) -> tuple[Manifests, Labels, int]:
    """Drop the rows whose label is not among the classes, unless they have a value for another target.

    If a feature reads other turns, such rows of a dialogue remain without labels, since a gap would reveal their label.

    Returns:
        The manifests, the labels, and the number of rows that remain only as context.
    """
    used_masks, retained_masks = {}, {}
    for corpus, manifest in manifests.items():
        has_other_label, has_value = np.zeros((2, len(manifest.ids)), bool)
        for by_corpus in labels.values():
            corpus_labels = by_corpus[corpus]
            if corpus_labels.other_labels is not None:
                has_other_label |= corpus_labels.other_labels != ""
            has_value |= ~np.isnan(corpus_labels.values)
        used_masks[corpus] = retained_masks[corpus] = has_value | ~has_other_label
        if get_dialogue_features(settings.pipeline_config.features):
            retained_masks[corpus] = used_masks[corpus] | (get_dialogue_names(manifest) != "")
    if not any(mask.any() for mask in used_masks.values()):
        return manifests, labels, 0
    context_row_count = sum(int((retained_masks[corpus] & ~used_masks[corpus]).sum()) for corpus in manifests)
    manifests = _select_rows(manifests, retained_masks)
    labels = {
        name: {
            corpus: by_corpus[corpus].mask_annotations(used_masks[corpus]).select_rows(retained_masks[corpus])
            for corpus in manifests
        }
        for name, by_corpus in labels.items()
    }
    return manifests, labels, context_row_count


def _concatenate_raters(labels_by_corpus: Mapping[str, TargetValues]) -> dict[str, np.ndarray]:
    """Concatenate each rater's values. A corpus prefix keeps equally named raters of different corpora apart."""
    frames = []
    for corpus, labels in labels_by_corpus.items():
        named_raters = [name for name in labels.raters if corpus and not name.startswith(ANONYMOUS_RATER_PREFIX)]
        frame = pd.DataFrame(labels.raters, range(len(labels.values)))
        frames.append(frame.rename(columns={name: f"{corpus}/{name}" for name in named_raters}))
    return {str(name): column.to_numpy(float) for name, column in pd.concat(frames).items()}


def _read_inputs(
    manifests: Manifests, settings: DataSettings, cache: Cache, issues: list[ValidationIssue]
) -> PipelineInputs:
    config = settings.pipeline_config
    if any(isinstance(part, FeatureTable | FrameTable | Conllu) for part in (config.features | config.steps).values()):
        # One table serves all corpora, so ids that collide between corpora are looked up with a corpus prefix.
        manifests = manifests | {
            name: manifest.with_column("id", get_prefixed_ids(name, manifest))
            for name, manifest in manifests.items()
            if manifest.has_id_collisions
        }
    inputs = {name: read_inputs(manifest, config, cache, issues) for name, manifest in manifests.items()}
    if get_dialogue_features(config.features):
        for name, manifest in manifests.items():
            inputs[name].notes.extend(summarize_dialogues(manifest))
    return concatenate_inputs(inputs)


def _summarize_other_labels(labels: Labels) -> Iterator[str]:
    """Yield the counts of the labels that ``data.other_labels: drop`` excludes."""
    for name, by_corpus in labels.items():
        for corpus, corpus_labels in by_corpus.items():
            if corpus_labels.other_labels is not None and (counts := Counter(filter(None, corpus_labels.other_labels))):
                listing = format_list(f"{count} {label}" for label, count in counts.most_common())
                scope = f" of {corpus}" if corpus else ""
                yield f"{counts.total()} rows{scope} have another {name} and are left out: {listing}."


def _summarize_missing_labels(
    labels: Labels, soft_labels: Mapping[str, np.ndarray], context_row_count: int
) -> Iterator[str]:
    """Yield the counts of the rows that lack a value for a target."""
    for name, by_corpus in labels.items():
        is_unlabeled = np.concatenate([np.isnan(corpus_labels.values) for corpus_labels in by_corpus.values()])
        soft_only_count = (is_unlabeled & ~np.isnan(soft_labels[name][:, 0])).sum() if name in soft_labels else 0
        if soft_only_count:
            yield f"{soft_only_count} rows have votes but no majority {name}. They are trained on, and never scored."
        if missing_count := is_unlabeled.sum() - soft_only_count - context_row_count:
            has_votes = any(corpus_labels.votes is not None for corpus_labels in by_corpus.values())
            reason = f"no {name}, or a tie of votes," if has_votes else f"no {name}"
            yield f"{missing_count} rows have {reason} and are left out for that target."


def _summarize_class_counts(targets: Sequence[Target], labels: Labels) -> Iterator[str]:
    for target in targets:
        if not target.classes:
            continue
        for corpus, corpus_labels in labels[target.name].items():
            counts = (f"{(corpus_labels.values == index).sum()} {label}" for index, label in enumerate(target.classes))
            scope = f" in {corpus}" if corpus else ""
            yield f"{target.name}{scope}: {format_list(counts)}."


def _check_split_columns(manifest: Manifest) -> Iterator[ValidationIssue]:
    """Yield an issue for each row that lacks the speaker or the fold that the split rule needs."""
    splits = set(manifest.splits)
    if "dev" in splits:
        return
    if manifest.speakers is not None:
        hint = "name every row's speaker, so that no speaker occurs in two partitions, or write Unknown."
        for row in np.flatnonzero((manifest.speaker_labels == "") & (manifest.splits != "test")):
            yield manifest.create_issue(row, "the speaker is empty", hint, skippable=True)
    if "test" not in splits and manifest.has_column("fold"):
        for row in np.flatnonzero(is_missing(manifest.get_strings("fold"))):
            yield manifest.create_issue(row, "the fold is empty", "give every row a fold.", skippable=True)


def _check_contexts(manifest: Manifest, inputs: PipelineInputs, settings: DataSettings) -> Iterator[ValidationIssue]:
    """Yield an issue for each feature that reads other turns but has no dialogues, or would read their labels."""
    for name, context in get_dialogue_features(settings.pipeline_config.features).items():
        if not get_dialogue_names(manifest).any():
            message = f"no row has a dialogue, which the feature {name!r} needs"
            hint = (
                "add a column dialogue, or map it in data.columns, as in {dialogue: conversation}. If each recording "
                "is one dialogue, write {dialogue: audio}."
            )
            yield ValidationIssue(manifest.path, None, message, hint)
        if not isinstance(context, Context):
            continue
        for column in inputs.tables.get(context.of, ()):
            if column.casefold() in _get_label_columns(settings):
                message = (
                    f"feature {name!r} would read other turns' labels, as {context.of!r} has the column {column!r}"
                )
                hint = "base it on a feature that lists only the other columns."
                yield ValidationIssue(manifest.path, None, message, hint)


def _check_frame_tables(
    manifest: Manifest, inputs: PipelineInputs, settings: DataSettings
) -> Iterator[ValidationIssue]:
    """Yield an issue for each FrameTable that has no frames, or has a label among its columns."""
    for name, sequences in inputs.frames.items():
        if not any(map(len, sequences)):
            yield ValidationIssue(
                manifest.path, None, f"no row has frames for the feature {name!r}", "add their files."
            )
        for column in get_frame_columns(list(inputs.tables[name])):
            if column.casefold() in _get_label_columns(settings):
                message = f"feature {name!r} would read the label {column!r} in its frames"
                yield ValidationIssue(manifest.path, None, message, "remove it from the FrameTable's 'columns'.")


def _get_label_columns(settings: DataSettings) -> set[str]:
    annotation_columns = (name for corpus in settings.corpora.values() for name in corpus.annotation_columns)
    return {name.casefold() for name in (*settings.target_kinds, *annotation_columns)}
