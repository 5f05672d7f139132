//! Planted faults in the use of tensor memory, marked as in `faults`.

use attn_sim::Machine;

use crate::faults::assert_caught;
use crate::{kernel, launch};

/// Words that stand for PTX, each of which may use those below it.
const WORDS: [(&str, &str); 17] = [
    ("BEGIN", "ALLOCATE 64; SYNC; ADDRESS; STORE; STORED; SYNC"),
    ("END", "SYNC; FREE 64"),
    ("ALLOCATE", "@p2 tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [s + 1008],"),
    ("ADDRESS", "ld.shared.u32 r10, [s + 1008]; add.u32 r11, r11, r10"),
    ("FREE", "@p2 tcgen05.dealloc.cta_group::1.sync.aligned.b32 r10,"),
    ("SYNC", "BEFORE; bar.sync 0; AFTER"),
    ("BEFORE", "tcgen05.fence::before_thread_sync"),
    ("AFTER", "tcgen05.fence::after_thread_sync"),
    ("STORED", "tcgen05.wait::st.sync.aligned"),
    ("STORE", "tcgen05.st.sync.aligned.32x32b.x8.b32 [r11], {t, t, t, t, t, t, t, t}"),
    ("LOADED", "tcgen05.wait::ld.sync.aligned"),
    ("LOAD", "tcgen05.ld.sync.aligned.32x32b.x1.b32 {r0}, [r11]"),
    ("ADD", "MMA [r10], d0, d0, r12, 1"),
    ("WEIGH", "MMA [r10 + 8], [r10], d0, r12, 0"),
    ("MMA", "@p0 tcgen05.mma.cta_group::1.kind::f16"),
    (
        "COMMIT",
        "@p0 tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [s + 1016]",
    ),
    ("WAIT", "{ retry: mbarrier.try_wait.parity.shared.b64 p1, [s + 1016], r9; @!p1 bra retry; }"),
];

/// A kernel of 128 threads, in which `p0` picks thread 0 and `p2` warp 0. `d0` describes a matrix at `s`, and
/// `r12` an f16 product of 128 x 8. After BEGIN, `r10` is the address of 64 columns, of which the first 8 are
/// written, and `r11` that of the warp's lanes. ADD accumulates in those 8, and WEIGH takes them as its A.
fn blackwell(body: &str) -> String {
    let prelude = "setp.eq.u32 p0, t, 0; setp.lt.u32 p2, t, 32; mov.u32 r9, 0; \
        @p0 mbarrier.init.shared.b64 [s + 1016], 1; \
        mad.lo.u32 r8, t, 4, s; st.shared.u32 [r8], 0; fence.proxy.async; bar.sync 0; \
        shr.u32 r8, s, 4; cvt.u64.u32 d0, r8; or.b64 d0, d0, 0x400000000000; mov.u32 r12, 0x08020010; \
        and.b32 r11, t, 96; shl.b32 r11, r11, 16;";
    let body = WORDS.iter().fold(body.to_owned(), |body, (word, text)| body.replace(word, text));
    kernel("sm_100a", &format!("{prelude} {body}"))
}

fn without_fences(ptx: &str) -> String {
    ptx.replace("tcgen05.fence::before_thread_sync", "")
        .replace("tcgen05.fence::after_thread_sync", "")
}

macro_rules! planted {
    ($($name:ident: $report:ident by $thread:literal saying $detail:literal in $body:literal)+) => {$(
        #[test]
        fn $name() {
            let messages = assert_caught("b200", &blackwell($body), 128, $report, $thread);
            messages.inspect(|messages| assert!(messages.contains($detail), "{messages}"));
        }
    )+};
}

const UNALLOCATED: &str = "use of tensor memory that is not allocated";
const UNWRITTEN: &str = "use of uninitialised tensor memory";
const EARLY: &str = "use of tensor memory before its wait";
const UNFENCED: &str = "missing tcgen05 fence";
const LEAK: &str = "tensor memory never freed";
const OUTSIDE: &str = "out-of-bounds access";
const RACE: &str = "shared-memory race";
const PROXY: &str = "missing proxy fence";
const DEADLOCK: &str = "deadlock";
const UNDEFINED: &str = "undefined use of an instruction";
const LACKING: &str = "a form that is not simulated";

planted! {
    a_store_before_any_allocation: UNALLOCATED by 96 saying "in no allocation" in "
        mov.u32 r10, 0;
        +> ALLOCATE 512; SYNC;
        !> STORE; STORED; SYNC; FREE 512;"
    a_store_that_does_not_wait_for_the_allocation: UNALLOCATED by 96 saying "no barrier between" in "
        mov.u32 r10, 0; @!p2 nanosleep.u32 0; ALLOCATE 512;
        +> SYNC;
        !> STORE; STORED; SYNC; FREE 512;"
    a_small_allocation_taken_to_begin_at_column_0: UNALLOCATED by 64 saying "column 0 of tensor memory" in "
        ALLOCATE 64; SYNC;
        +> ADDRESS;
        !> STORE; STORED; END;"
    a_load_past_the_allocation: UNALLOCATED by 32 saying "in no allocation" in "
        BEGIN; add.u32 r11, r11, 64;
        +> sub.u32 r11, r11, 1;
        !> LOAD; LOADED; END;"
    a_load_of_what_was_freed: UNALLOCATED by 0 saying "in no allocation" in "
        BEGIN; END;
        +> exit;
        !> @p2 LOAD;"
    a_free_of_part_of_an_allocation: UNALLOCATED by 0 saying "no allocation has 32 columns" in "
        BEGIN; mov.u32 r1, 32;
        +> mov.u32 r1, 64;
        !> FREE r1;"
    an_allocation_that_is_never_freed: LEAK by 0 saying "these 64 columns" in "
        !> ALLOCATE 64; SYNC; ADDRESS;
        +> FREE 64;"
    an_allocation_that_grows: UNDEFINED by 0 saying "may not grow" in "
        BEGIN; END; mov.u32 r1, 128;
        +> mov.u32 r1, 32;
        !> ALLOCATE r1; SYNC; ADDRESS; FREE r1;"
    an_allocation_after_giving_up_the_right: UNDEFINED by 0 saying "gave up its right" in "
        +> bra allocate;
        @p2 tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;
        !> allocate: BEGIN; END;"
    more_columns_than_there_are: DEADLOCK by 0 saying "more columns of tensor memory than are free" in "
        mov.u32 r10, 0; ALLOCATE 512;
        +> FREE 512;
        !> ALLOCATE 512; FREE 512;"
    a_load_from_the_lanes_of_another_warp: OUTSIDE by 32 saying "warp 1 has only lanes 32 to 63" in "
        BEGIN; mov.u32 r1, r10;
        +> mov.u32 r1, r11;
        !> mov.u32 r11, r1; LOAD; LOADED; END;"
    a_store_to_the_lanes_of_another_warp: OUTSIDE by 32 saying "warp 1 has only lanes 32 to 63" in "
        BEGIN; mov.u32 r1, r10;
        +> mov.u32 r1, r11;
        !> mov.u32 r11, r1; STORE; STORED; END;"
    halves_of_a_store_that_disagree: UNDEFINED by 32 saying "give one cell different values" in "
        BEGIN;
        +> and.b32 t, t, 15;
        !> tcgen05.st.sync.aligned.16x32bx2.x1.b32 [r11], 0, {t}; STORED; END;"
    scales_overwritten_under_their_product: EARLY by 96 saying "which thread 0 reads" in "
        BEGIN; and.b32 t, t, 31; STORE; STORED; SYNC;
        @p0 tcgen05.mma.cta_group::1.kind::mxf8f6f4.block_scale [r10 + 8], d0, d0, 0x08820000, [r10], [r10], 0; COMMIT; SYNC;
        +> WAIT; AFTER;
        !> STORE; STORED; END;"
    a_load_before_the_wait_for_a_store: EARLY by 32 saying "no tcgen05.wait::st since" in "
        BEGIN; STORE;
        +> STORED;
        !> LOAD; LOADED; END;"
    a_store_before_the_wait_for_a_load: EARLY by 32 saying "no tcgen05.wait::ld since" in "
        BEGIN; LOAD; STORED;
        +> LOADED;
        !> STORE; STORED; END;"
    a_product_of_weights_before_the_wait_for_them: EARLY by 0 saying "no tcgen05.wait::st since" in "
        BEGIN; STORE;
        +> STORED;
        SYNC;
        !> WEIGH; COMMIT; WAIT; END;"
    a_product_over_scores_whose_wait_follows_the_barrier: EARLY by 0 saying "no barrier after its tcgen05.wait::ld" in "
        BEGIN; LOAD; SYNC; LOADED; @p2 nanosleep.u32 0; @p2 nanosleep.u32 0;
        +> SYNC;
        !> ADD; COMMIT; WAIT; END;"
    a_load_of_a_product_that_was_not_committed: EARLY by 96 saying "no tcgen05.commit by that thread" in "
        BEGIN; COMMIT; ADD; WAIT; SYNC;
        +> mov.u32 r9, 1; COMMIT; WAIT; AFTER;
        !> LOAD; LOADED; END;"
    a_commit_by_another_thread: EARLY by 0 saying "no tcgen05.commit by that thread" in "
        BEGIN; ADD; SYNC; setp.eq.u32 p0, t, 1;
        +> setp.eq.u32 p0, t, 0;
        !> COMMIT; WAIT; AFTER; LOAD; LOADED; END;"
    a_wait_with_no_commit: DEADLOCK by 0 saying "no tcgen05.commit follows what thread 0 issued at line 13" in "
        BEGIN; ADD;
        +> COMMIT;
        !> WAIT; END;"
    a_load_that_does_not_wait_for_the_commit: EARLY by 0 saying "no wait for the mbarrier" in "
        BEGIN; ADD; COMMIT; SYNC;
        +> WAIT; AFTER;
        !> LOAD; LOADED; END;"
    a_wait_for_the_wrong_phase_of_a_commit: EARLY by 0 saying "no wait for the mbarrier" in "
        BEGIN; ADD; COMMIT; SYNC; mov.u32 r9, 1;
        +> mov.u32 r9, 0;
        !> WAIT; AFTER; LOAD; LOADED; END;"
    a_free_under_a_product: EARLY by 0 saying "it frees" in "
        BEGIN; ADD; COMMIT;
        +> WAIT;
        !> END;"
    weights_overwritten_under_their_product: EARLY by 0 saying "which thread 0 reads at line 13" in "
        BEGIN; WEIGH; COMMIT; SYNC;
        +> WAIT; AFTER;
        !> STORE; STORED; END;"
    a_product_of_what_the_last_has_not_finished: EARLY by 0 saying "accumulates in at line 13" in "
        BEGIN; ADD; COMMIT;
        +> WAIT; SYNC; mov.u32 r9, 1;
        !> WEIGH; COMMIT; WAIT; END;"
    a_product_of_another_shape_in_the_same_accumulator: EARLY by 0 saying "accumulates in at line 13" in "
        BEGIN; ADD; mov.u32 r12, 0x04020010;
        +> mov.u32 r12, 0x08020010;
        !> ADD; COMMIT; WAIT; END;"
    a_product_that_a_whole_warp_issues: EARLY by 1 saying "which thread 0 accumulates in" in "
        BEGIN; mov.pred p0, p2;
        +> setp.eq.u32 p0, t, 0;
        !> ADD; COMMIT; WAIT; END;"
    a_product_into_its_own_operand: UNDEFINED by 0 saying "overlaps its own operand" in "
        BEGIN; add.u32 r1, r10, 4;
        +> add.u32 r1, r10, 8;
        !> MMA [r1], [r10], d0, r12, 0; COMMIT; WAIT; END;"
    a_first_product_that_adds: UNWRITTEN by 0 saying "nothing has written" in "
        BEGIN; mov.pred p3, 1;
        +> mov.pred p3, 0;
        !> MMA [r10 + 8], d0, d0, r12, p3; COMMIT; WAIT; END;"
    shared_memory_overwritten_under_a_product: RACE by 0 saying "which line 13 may still be reading" in "
        BEGIN; ADD; COMMIT;
        +> WAIT;
        !> @p0 st.shared.u32 [s + 112], 1; WAIT; END;"
    a_stage_refilled_under_a_copy: RACE by 0 saying "which line 13 may still be reading" in "
        BEGIN; @p0 tcgen05.cp.cta_group::1.128x128b [r10], d0; COMMIT;
        +> WAIT; bar.sync 0; mov.u32 r9, 1;
        !> @p0 cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [s], [buffer], 16, [s + 1016];
        @p0 mbarrier.arrive.expect_tx.shared.b64 _, [s + 1016], 16; WAIT; END;"
    a_product_of_what_was_stored_without_a_proxy_fence: PROXY by 0 saying "fence.proxy.async" in "
        BEGIN; @p0 st.shared.u32 [s], 1;
        +> fence.proxy.async;
        !> ADD; COMMIT; WAIT; END;"
    a_load_with_no_fence_after_the_wait_for_its_product: UNFENCED by 0 saying "fence::after_thread_sync" in "
        BEGIN; ADD; COMMIT; AFTER; WAIT;
        +> AFTER;
        !> LOAD; LOADED; END;"
    a_store_with_no_fence_before_the_barrier: UNFENCED by 0 saying "fence::before_thread_sync" in "
        BEGIN; STORE; STORED;
        +> BEFORE;
        bar.sync 0; BEFORE; AFTER;
        !> WEIGH; COMMIT; WAIT; END;"
    a_product_with_no_fence_after_the_barrier: UNFENCED by 0 saying "fence::after_thread_sync" in "
        BEGIN; LOAD; LOADED; BEFORE; bar.sync 0;
        +> AFTER;
        !> ADD; COMMIT; WAIT; END;"
    a_copy_for_another_thread_with_no_fence: UNFENCED by 32 saying "fence::before_thread_sync" in "
        BEGIN; @p0 tcgen05.cp.cta_group::1.128x256b [r10], d0;
        +> BEFORE;
        bar.sync 0; AFTER; setp.eq.u32 p0, t, 32;
        !> WEIGH; COMMIT; WAIT; END;"
    scales_that_differ_between_the_quarters: UNDEFINED by 0 saying "not the same in every group of 32 lanes" in "
        BEGIN;
        +> and.b32 t, t, 31; STORE; STORED; SYNC;
        !> @p0 tcgen05.mma.cta_group::1.kind::mxf8f6f4.block_scale [r10 + 8], d0, d0, 0x08820000, [r10], [r10], 0;
        COMMIT; WAIT; END;"
    a_descriptor_in_the_format_of_wgmma: UNDEFINED by 0 saying "0b001 in bits 46 to 48" in "
        BEGIN; and.b64 d1, d0, 0xffff;
        +> mov.b64 d1, d0;
        !> MMA [r10], d0, d1, r12, 1; COMMIT; WAIT; END;"
    a_shape_that_does_not_exist: UNDEFINED by 0 saying "has M = 32" in "
        BEGIN; mov.u32 r12, 0x02020010;
        +> mov.u32 r12, 0x04020010;
        !> ADD; COMMIT; WAIT; END;"
    a_swizzle_that_only_a_figure_gives: LACKING by 0 saying "32-byte atoms" in "
        BEGIN; or.b64 d0, d0, 0x2000000000000000;
        !> ADD;"
}

#[test]
fn only_a_foreign_kernel_with_no_fence_at_all_is_excused_from_fences() {
    let ptx = blackwell("BEGIN; ADD; COMMIT; WAIT; AFTER; LOAD; LOADED; END;");
    let unfenced = without_fences(&ptx);
    let named =
        |name: &str| launch(&unfenced.replace("entry test", &format!("entry {name}")), 1, 128);
    let outcome = Machine::with("b200").run_test(|| {
        assert!(launch(&ptx, 1, 128).is_ok() && named("attn_fwd").is_ok());
        assert!(named("attn_tcgen05_f16_d64_sm_100a").is_err());
    });
    outcome.inspect(|outcome| assert!(outcome.messages.contains(UNFENCED), "{}", outcome.messages));
}

/// Warps 0 and 4 reach the same lanes.
#[test]
fn two_warps_of_an_excused_kernel_may_store_to_a_cell_at_once_if_they_agree_and_both_wait() {
    let outcome = Machine::with("b200").run_test(|| {
        let [fenced, differing, unawaited] = [(127, ""), (255, ""), (127, "@p3")].map(|(mask, wait)| {
            blackwell(&format!(
                "ALLOCATE 64; SYNC; ADDRESS; setp.lt.u32 p3, t, 128; and.b32 t, t, {mask}; STORE; {wait} STORED; END;"
            ))
        });
        assert!(launch(&without_fences(&fenced), 1, 256).is_ok());
        for ptx in [without_fences(&differing), without_fences(&unawaited), fenced] {
            assert!(launch(&ptx, 1, 256).is_err());
        }
    });
    outcome.inspect(|outcome| assert_eq!(outcome.messages.matches(EARLY).count(), 3));
}

/// The heart of FlashAttention-4: the next scores go over the weights with no wait, and the one commit vouches
/// for both products.
#[test]
fn scores_may_follow_the_product_of_the_weights_that_they_overwrite() {
    let ptx = blackwell(
        "BEGIN; mov.u32 r1, 0;
        again: WEIGH; MMA [r10], d0, d0, r12, 0; COMMIT; WAIT; AFTER; LOAD; LOADED; STORE; STORED; SYNC;
        add.u32 r1, r1, 1; and.b32 r9, r1, 1; setp.lt.u32 p3, r1, 5; @p3 bra again; END;",
    );
    for seed in [None, Some(1), Some(2)] {
        let outcome = Machine { seed, ..Machine::with("b200") }
            .run_test(|| drop(launch(&ptx, 3, 128).unwrap()));
        let Some(outcome) = outcome else { continue };
        let (stats, name) = (outcome.stats.total, "tcgen05.mma.cta_group::1.kind::f16".to_owned());
        let in_a_block = 10 * 2 * 128 * 8 * 16;
        assert_eq!(stats.mma, [(name.clone(), 3 * 10)].into());
        assert_eq!(
            (stats.flops, stats.busiest_block_flops),
            ([(name, 3 * in_a_block)].into(), in_a_block)
        );
    }
}

/// Two commits may both arrive before the first wait, which then never sees its phase.
#[test]
fn a_seed_shows_up_a_waiter_that_commits_can_lap() {
    let ptx = blackwell(
        "BEGIN; ADD; COMMIT; ADD; COMMIT; bar.sync 0; WAIT; bar.sync 0; mov.u32 r9, 1; WAIT; END;",
    );
    let hangs = |seed| {
        let outcome =
            Machine { seed, ..Machine::with("b200") }.run_test(|| drop(launch(&ptx, 1, 128)));
        outcome.map(|outcome| outcome.messages.contains(DEADLOCK))
    };
    let found: Vec<bool> = (1..=4).filter_map(|seed| hangs(Some(seed))).collect();
    assert!(found.is_empty() || found.contains(&true));
}

#[test]
fn what_the_target_or_the_simulator_lacks_is_refused_when_it_is_loaded() {
    let of_kind = |kind: &str| format!("tcgen05.mma.cta_group::1.{kind} [r0], d0, d0, r0, p0;");
    let cases = [
        ("sm_100", of_kind("kind::f16"), "needs the target sm_100a, sm_100f"),
        ("sm_100f", of_kind("kind::i8"), "needs the target sm_100a or sm_110a"),
        ("sm_100a", of_kind("ws.kind::f16"), "`.ws` is not simulated"),
        ("sm_100a", of_kind("kind::f16").replace("::1", "::2"), "`.cta_group::2` is not simulated"),
        (
            "sm_100a",
            "tcgen05.cp.cta_group::1.4x256b [r0], d0;".into(),
            "`.4x256b` is not simulated",
        ),
        (
            "sm_100a",
            "tcgen05.ld.red.sync.aligned.32x32b.x2.max.f32 {r0, r1}, r2, [r3];".into(),
            "sm_103a",
        ),
        ("sm_100", "cvt.rz.ue8m0x2.f32 h0, r0, r0;".into(), "needs the target sm_100a, sm_120a"),
    ];
    let outcome = Machine::with("b200").run_test(|| {
        cases
            .iter()
            .for_each(|(target, body, _)| assert!(launch(&kernel(target, body), 1, 32).is_err()));
        assert!(
            launch(
                &kernel("sm_100a", "").replace("address) {", "address) .reqnctapercluster 2 {"),
                2,
                32
            )
            .is_err()
        );
    });
    let Some(outcome) = outcome else { return };
    let reasons = cases.iter().map(|case| case.2).chain(["clusters are not simulated"]);
    assert_eq!(outcome.messages.lines().count(), cases.len() + 1, "{}", outcome.messages);
    outcome
        .messages
        .lines()
        .zip(reasons)
        .for_each(|(line, reason)| assert!(line.contains(reason), "{line}"));
}
