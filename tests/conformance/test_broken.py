"""The suite bites: each broken plugin fails the check meant for it, and its sound base passes."""

import functools
import json
import random

import pytest

from modfs_conformance import DiskProbes
from modfs_conformance.results import Outcome
from modfs_conformance.running.runner import Harness
from tests.conformance.broken import BROKEN, SOUND, scheme_of
from tests.conformance.broken.bench import PLUGIN, MovableStore

# By area: each plugin, and the check that is meant for it.
MEANT = {
    "writing": {
        "publishes-on-abort": "abort_publishes_nothing[128KiB-replaced]",
        "publishes-on-flush": "nothing_is_published_before_close[flush-new]",
        "truncates-on-open": "exception_publishes_nothing[wb-replaced]",
        "litters-on-abort": "abort_publishes_nothing[128KiB-new]",
        "leaves-old-tail": "replacing_leaves_no_old_tail[3]",
        "skips-empty-files": "every_byte_arrives[0]",
        "keeps-callers-buffer": "callers_buffer_is_not_kept",
        "drops-last-chunk": "every_byte_arrives[256KiB+1]",
        "trusts-size-hint": "size_hint_may_be_wrong[high]",
        "tells-last-write": "pieces_arrive_in_order_and_tell_counts_them[uneven]",
        "translates-newlines": "text_is_utf8_unless_told_otherwise",
        "shares-staging-name": "overlapping_writers_do_not_mix",
        "version-is-size": "version_changes_with_the_content",
    },
    "appending": {
        "append-tells-from-zero": "tell_counts_from_the_old_size",
        "append-truncates": "appends_follow_the_old_content",
        "append-ignores-flush": "flush_publishes_each_byte_once[flush]",
        "append-keeps-aborted": "abort_keeps_what_was_flushed[131072]",
    },
    "reading": {
        "rounds-direct-reads": "direct_reader_gives_the_same_bytes",
        "takes-short-read-for-end": "read_is_short_only_at_the_end",
        "range-end-is-inclusive": "range_gives_exactly_its_bytes",
        "zero-length-means-all": "range_gives_exactly_its_bytes",
        "pads-past-end": "length_past_the_end_is_out_of_range[10]",
        "ignores-seek-back": "file_object_behaves_as_pythons_own",
        "tears-reads": "pinned_reader_never_sees_the_replacement[same-size-while-reading]",
        "maps-writable": "map_is_the_content_and_read_only[1]",
        "maps-empty-files": "empty_file_cannot_be_mapped",
        "copy-on-write-writes-through": "copy_on_write_map_never_changes_the_file",
        "wrong-checksum": "stat_describes_the_content",
        "identity-is-content": "different_files_have_different_identities",
        "mtime-in-seconds": "mtime_is_in_nanoseconds_since_the_epoch",
    },
    "read_only": {
        "reports-packed-size": "file_is_as_long_as_stat_says",
        "ignores-offset": "ranges_agree_with_the_whole",
        "lists-directories-as-files": "what_is_listed_is_found",
    },
    "listing": {
        "drops-second-page": "listing_longer_than_a_page_is_whole",
        "skips-key-between-pages": "listing_longer_than_a_page_is_whole",
        "stale-listings": "listing_shows_each_change_at_once",
        "hides-dot-files": "listing_holds_the_children_alone",
        "walk-omits-empty-directories": "walk_goes_from_the_top_down",
        "prefix-is-directory": "neighbours_with_a_common_prefix_are_not_listed",
    },
    "deleting": {
        "deletes-by-prefix": "neighbours_with_a_common_prefix_are_spared[rmtree-directory]",
        "sync-dir-opens-as-file": "syncing_a_directory_changes_nothing",
        "rmtree-leaves-markers": "rmtree_takes_everything_below",
        "rmdir-takes-contents": "rmdir_refuses_a_directory_with_anything_in_it[.hidden]",
    },
    "outcomes": {
        "hides-undeclared": "name_of_both_kinds_is_read_as_the_file_and_listed_as_the_directory",
        "stray-key-error": "outcome[read_bytes-path-missing]",
        "directory-reads-as-empty": "outcome[read_bytes-empty-directory]",
        "lists-missing-as-empty": "outcome[listdir-path-missing]",
        "remove-ignores-missing": "outcome[remove-path-missing]",
        "mkdir-ignores-existing": "outcome[mkdir-empty-directory]",
        "rename-keeps-source": "source_is_a_read[rename-file]",
        "rename-refuses-to-replace": "destination_is_a_write[rename-file]",
        "rename-moves-into-directory": "destination_is_a_write[rename-full-directory]",
    },
    "names": {
        "decodes-percent": "each_name_is_its_own_file[percent]",
        "cuts-at-query": "each_name_is_its_own_file[query]",
        "normalises-unicode": "each_name_is_its_own_file[unicode-forms]",
        "folds-case": "each_name_is_its_own_file[case]",
        "strips-spaces": "each_name_is_its_own_file[space]",
        "backslash-separates": "each_name_is_its_own_file[quotes]",
        "restricts-undeclared": "each_name_is_its_own_file[dots]",
        "restricts-last-name-only": "restricted_name_is_refused_by_every_call[above]",
        "keeps-dots": "spellings_of_a_path_mean_one_file[dir/sub/../file]",
        "remove-expands-wildcards": "brackets_are_not_a_pattern",
        "prefix-is-like-pattern": "each_name_is_its_own_directory[wildcards]",
    },
    "capabilities": {
        "create-overwrites": "create_never_replaces[3]",
        "makes-parents": "real_directories_are_never_implied",
        "marks-every-directory": "implicit_directory_lasts_as_long_as_its_files",
    },
    "differences": {
        "hides-nothing": "file_hides_the_directory_of_its_name[marker]",
        "file-destroys-directory": "hidden_file_is_reached_by_its_name",
        "remembers-emptied-tree": "rmtree_takes_what_was_hidden[top]",
        "lasts-one-level": "implied_directory_outlasts_its_files[remove]",
        "discards-in-silence": "commit_fails_a_rivals_upload[none]",
        "discards-by-prefix": "upload_outlasts_all_but_a_commit_of_its_name",
        "keeps-folders-forever": "lasting_directory_can_be_deleted[rmtree]",
    },
    "copying": {
        "copy-clears-destination": "failed_copy_keeps_destination",
        "copy-assumes-own-scheme": "copy_carries_every_byte[upload]",
        "rename-by-prefix": "only_the_named_file_is_taken[rename]",
    },
    "cloning": {
        "clone-is-symbolic-link": "either_name_outlives_a_change_to_the_other[remove-source]",
        "clone-takes-source": "clone_has_every_byte[3]",
        "clone-keeps-old-file": "clone_replaces_a_file",
        "clone-clears-destination": "failed_clone_changes_nothing[missing]",
        "clone-leaves-staging": "clone_can_be_made_again",
    },
    "threads": {
        "shares-file-position": "one_reader_serves_many_threads",
        "bound-to-one-thread": "threads_keep_to_their_own_files",
        "replaces-in-place": "readers_never_see_part_of_a_replacement[write]",
        "deletes-before-replacing": "readers_never_see_part_of_a_replacement[write]",
        "rename-takes-two-steps": "rename_is_one_step",
        "create-races": "one_racing_creator_wins",
        "makedirs-stops-at-rivals-parent": "racing_makedirs_each_make_their_own",
    },
    "processes": {
        "falsely-cross-process": "processes_see_each_others_commits",
        "remembers-absence": "processes_see_each_others_commits",
        "falsely-fork-safe": "forked_child_writes",
        "create-locks-one-process": "one_racing_process_creates_the_file",
        "killed-writer-leaves-part": "killed_writer_publishes_nothing",
        "spools-until-any-exit": "ordinary_exit_ends_no_file_wrongly",
        "commits-at-exit": "ordinary_exit_ends_no_file_wrongly",
    },
    "conditions": {
        "ignores-condition": "only_the_current_version_matches[write]",
        "copy-drops-condition": "only_the_current_version_matches[copy]",
        "deletes-any-version": "stat_is_fresh_after_a_conditional_change[delete]",
        "condition-passes-missing-file": "missing_file_matches_no_version[write]",
        "delete-version-misses-directory": "conditional_delete_takes_no_directory",
        "miss-leaves-litter": "condition_is_judged_at_the_commit",
        "looks-for-file-at-open": "deletion_before_the_commit_is_not_undone",
        "judges-at-open": "condition_is_judged_at_the_commit",
        "counts-versions-per-file": "version_never_comes_back",
        "lists-other-versions": "listed_and_opened_versions_match",
        "condition-races": "one_racing_thread_changes_a_version",
        "condition-locks-one-process": "one_racing_process_changes_a_version",
    },
    "sizes": {
        "caps-one-read": "large_file_moves_in_one_call",
        "caps-one-write": "large_file_moves_in_one_call",
        "sorts-parts-as-text": "large_file_moves_in_one_call",
        "spills-into-place": "large_file_streams_from_one_buffer",
        "loses-full-chunk": "every_edge_of_a_chunk_is_a_good_size",
        "skips-byte-at-chunk": "range_may_start_and_end_anywhere",
        "preallocates-large-files": "size_hint_may_be_far_out",
        "discards-undeclared": "large_writers_of_one_file_do_not_mix",
        "names-parts-by-path": "large_writers_of_one_file_do_not_mix",
        "keeps-ten-thousand-parts": "file_may_have_very_many_pieces",
        "drops-final-hole": "content_means_nothing_to_the_store[holes]",
        "unpacks-archives": "content_means_nothing_to_the_store[gzip]",
        "large-reads-share-position": "one_reader_serves_large_reads_at_once",
        "pins-only-small-files": "large_reader_is_pinned_too",
        "fetches-pieces-unpinned": "large_read_is_of_one_version",
        "parts-drop-conditions": "large_write_that_must_not_land_does_not[condition]",
        "large-append-jumps-queue": "large_appends_follow_in_order",
        "joins-thirty-two-parts": "log_takes_many_flushes",
        "copies-one-round": "large_file_is_copied_whole",
        "durable-writes-share-buffer": "checkpoint_of_several_shards_loads",
    },
    "huge": {
        "wraps-offsets": "offsets_pass_4_gib",
        "reads-with-one-system-call": "one_call_moves_over_2_gib",
        "lists-ten-thousand": "listing_of_over_10_000_entries_is_whole",
    },
    "pages": {
        "drops-full-last-page": "listing_is_whole_at_the_edge_of_every_page",
        "mangled-page-token": "listing_is_whole_at_the_edge_of_every_page",
        "stops-at-page-without-files": "page_may_hold_nothing_but_directories",
    },
    "paths": {
        "cuts-long-keys": "path_is_its_own_or_refused[path-1200]",
        "hashes-long-names": "path_is_its_own_or_refused[name-256]",
        "keys-by-checksum": "path_is_its_own_or_refused[same-hash]",
        "overwrites-side-file": "path_is_its_own_or_refused[side-files]",
    },
    "races": {
        "create-races-rarely": "one_creator_wins_every_time",
        "create-races-rarely-on-disk": "one_process_creates_each_of_many_files",
        "condition-races-rarely": "one_change_of_a_version_wins_every_time",
        "compacts-by-deleting": "replaced_file_is_always_there_and_whole",
        "stats-before-opening": "replaced_file_is_always_there_and_whole",
        "replaces-under-own-lock": "file_that_another_process_replaces_is_always_whole",
        "listing-stats-vanished-file": "busy_directory_lists_what_stays",
        "reuses-buffer-early": "writers_of_different_files_never_mix",
        "append-races-rarely": "appenders_never_lose_a_line",
    },
    "failures": {
        "shortage-is-absence": "running_out_of_descriptors_is_an_error",
        "connects-to-nothing": "connecting_without_descriptors_is_an_error",
        "ignores-short-write": "full_disk_is_an_error",
        "lists-error-as-empty": "failed_system_call_is_an_error",
        "swallows-failed-sync": "failed_sync_is_an_error[write]",
        "outage-is-absence": "outage_is_an_error[open]",
        "swallows-failed-commit": "commit_raises_or_is_true[sweep]",
        "reopens-lost-spool": "commit_raises_or_is_true[clean-temporary-directory]",
        "reads-lost-chunks-as-zeros": "reader_of_a_lost_file_invents_nothing[removed]",
    },
    "kills": {"kill-falls-between-steps": "kill_inside_a_write_leaves_old_or_new"},
    "power_loss": {
        "never-syncs": "saved_checkpoint_survives",
        "syncs-no-directory": "durable_change_survives[replace]",
        "forgets-sync-dir": "synced_deletion_survives",
    },
    "leaks": {
        "leaks-descriptor-on-abort": "descriptors_and_threads_come_back",
        "leaks-read-ahead-thread": "descriptors_and_threads_come_back",
        "leaks-upload-pool": "large_transfers_keep_no_descriptor_or_thread",
        "never-closes-pool": "closed_filesystem_keeps_nothing",
        "remembers-every-write": "memory_comes_back",
        "leaks-native-buffers": "memory_comes_back",
    },
    "litter": {
        "abort-keeps-hidden-staging": "aborted_writer_leaves_no_local_file",
        "commit-keeps-spool": "committed_writer_leaves_no_temporary_file",
        "sweeps-nothing": "sweep_finds_what_a_killed_writer_left",
        "sweep-ignores-age": "sweep_spares_files_and_live_writers[small]",
        "keeps-replaced-files": "space_comes_back",
        "sweep-only-lists": "space_of_a_killed_writer_comes_back",
    },
    "freshness": {
        "rename-keeps-old-checksum": "every_view_shows_a_change[rename]",
        "reuses-open-map": "every_view_shows_a_change[write]",
        "trusts-size-of-cached-file": "every_view_shows_a_change_from_elsewhere",
        "rename-forgets-counter": "no_change_brings_a_version_back[rename-away]",
    },
    "bystanders": {
        "abort-deletes-new-log": "abort_undoes_nothing_of_a_rival[append]",
        "rename-clears-whole-destination": (
            "call_on_a_file_spares_the_directory_of_that_name[rename-onto]"
        ),
    },
    "wear": {"refusal-keeps-connection": "store_works_after_many_bad_endings[create-again]"},
    "stat_cache": {"keeps-own-stat-cache": "lag_is_bounded_by_the_age"},
    "checkpoints": {"flips-bit-when-durable": "round_trip"},
    "sequences": {
        "append-revives-removed": "random_calls_match_the_model",
        "stale-after-rename": "random_calls_match_the_model",
    },
}
CHECK_FOR = {
    scheme: f"{area}::test_{name}" for area, row in MEANT.items() for scheme, name in row.items()
}
FATES = {"hangs": "It hung", "crashes": "The process crashed"}
BASE_OF = {
    scheme_of(cls): scheme_of(next(base for base in cls.__mro__ if base in SOUND)) for cls in BROKEN
}
BASE_OF["falsely-cross-process"] = "disk"  # Its own base makes no such claim, and is not checked.


@pytest.fixture(scope="module")
def run_check(tmp_path_factory):
    tree = tmp_path_factory.mktemp("tree")  # Its content is for the read-only plugins.
    (tree / "directory").mkdir()
    for name in "file", "directory/file":
        (tree / name).write_bytes(random.Random(name).randbytes(1000))
    store = MovableStore(tree, seed=0)

    with Harness(store, timeout=60, large=True, probes=DiskProbes()) as harness:
        checks = {check.id: check for check in harness.checks()}

        @functools.cache
        def run(scheme, check_id):
            store.move_to(f"{scheme}://{tree}")
            assert harness.prepare() is None
            result = harness.run(checks[check_id])
            harness.clean_up()
            return result

        yield run


def test_every_broken_plugin_is_put_to_the_test():
    assert sorted([*CHECK_FOR, *FATES]) == sorted(BASE_OF)


@pytest.mark.parametrize(
    "scheme",
    [pytest.param(s, marks=[pytest.mark.large] * (s in MEANT["huge"])) for s in CHECK_FOR],
)
def test_defect_fails_the_check_meant_for_it(run_check, scheme):
    sound = run_check(BASE_OF[scheme], CHECK_FOR[scheme])
    assert sound.outcome is Outcome.PASSED, sound.detail
    broken = run_check(scheme, CHECK_FOR[scheme])
    assert broken.outcome is Outcome.FAILED
    for accident in "The set-up failed", *FATES.values():
        assert accident not in broken.detail


@pytest.mark.parametrize(
    ("scheme", "check_id"),
    [
        ("hiding", "sequences::test_random_calls_match_the_model"),
        ("hiding", "bystanders::test_call_on_a_file_spares_the_directory_of_that_name[write]"),
        ("lasting", "sequences::test_random_calls_match_the_model"),
        ("lasting", "stat_cache::test_vanished_directory_shows_at_once"),
        ("restricted", "names::test_each_name_is_its_own_file[dots]"),
        ("discarding", "differences::test_commit_fails_a_rivals_upload[create]"),
        ("discarding", "differences::test_commit_fails_a_rivals_upload[version]"),
        ("replaces-only", "conditions::test_undeclared_condition_is_refused[delete]"),
        ("replaces-only", "conditions::test_one_racing_thread_changes_a_version"),
        ("serial", "sizes::test_checkpoint_of_several_shards_loads"),
    ],
)
def test_store_that_declares_how_it_differs_passes(run_check, scheme, check_id):
    result = run_check(scheme, check_id)
    assert result.outcome is Outcome.PASSED, result.detail


@pytest.mark.parametrize(("scheme", "fate"), FATES.items(), ids=FATES)
def test_hang_or_crash_fails_that_check_alone(run_modfs, pytestconfig, tmp_path, scheme, fate):
    renames, follows = "test_rename_works_whether_or_not", "test_implicit_directory_lasts"
    result = run_modfs(
        *("conformance", f"{scheme}:///", "--plugin", PLUGIN, "--timeout", 2),
        *("-k", f"{renames} or {follows}", "--json", tmp_path / "report.json"),
        cwd=pytestconfig.rootpath,
    )
    assert result.returncode == 1, result.stderr
    (target,) = json.loads((tmp_path / "report.json").read_text())["targets"]
    assert [check["outcome"] for check in target["checks"]] == ["failed", "passed"]
    assert fate in target["checks"][0]["detail"]


@pytest.mark.parametrize(("scheme", "is_bounded"), [("disk", True), ("flat", False)])
def test_copy_that_holds_a_whole_file_gets_a_caveat(run_check, scheme, is_bounded):
    result = run_check(scheme, "sizes::test_large_file_is_copied_whole")
    assert result.outcome is Outcome.PASSED
    assert ["bounded memory" in text for text in result.findings.caveats] == [True] * (
        not is_bounded
    )


def test_failing_sequence_is_cut_to_the_calls_that_matter(run_check):
    scheme = "append-revives-removed"
    detail = run_check(scheme, CHECK_FOR[scheme]).detail
    sequence = detail.partition("The shortest failing sequence")[2].partition("In the check")[0]
    # A write, its removal, an append, and the read that shows it. Shrinking may stop a step short.
    assert 4 <= sequence.count("modfs.") <= 5, sequence
