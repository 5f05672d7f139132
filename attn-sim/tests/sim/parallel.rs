//! Correct kernels that synchronise in unusual ways must run, and raise no alarm, in any order.

use attn_sim::Machine;

use crate::{kernel, launch};

fn in_several_orders(body: &str, blocks: u32, threads: u32, check: impl Fn(&[u32])) {
    for seed in [None, Some(1), Some(2)] {
        Machine { seed, ..Machine::with("l4") }
            .run_test(|| check(&launch(&kernel("sm_80", body), blocks, threads).unwrap()));
    }
}

#[test]
fn lanes_of_one_warp_can_take_a_lock_in_turn() {
    let body = "take: atom.acquire.gpu.global.cas.b32 r0, [buffer], 0, 1;
        setp.ne.u32 p0, r0, 0;
        @p0 bra take;
        ld.global.u32 r1, [buffer + 4]; add.u32 r1, r1, 1; st.global.u32 [buffer + 4], r1;
        atom.release.gpu.global.exch.b32 r0, [buffer], 0;";
    in_several_orders(body, 3, 40, |words| assert_eq!(words[..2], [0, 121]));
}

#[test]
fn blocks_that_fit_on_the_gpu_together_can_wait_for_one_another() {
    let body = "red.global.add.u32 [buffer], 1;
        wait: ld.acquire.gpu.global.u32 r0, [buffer];
        setp.lt.u32 p0, r0, 6;
        @p0 bra wait;";
    in_several_orders(body, 6, 1, |words| assert_eq!(words[0], 6));
}

#[test]
fn a_named_barrier_hands_data_from_one_warp_to_another() {
    let body = "and.b32 r0, t, 31; mad.lo.u32 r0, r0, 4, s;
        setp.lt.u32 p0, t, 32;
        @p0 bra consume;
        st.shared.u32 [r0], t; bar.arrive 1, 64; exit;
        consume: bar.sync 1, 64; ld.shared.u32 r1, [r0]; st.global.u32 [own], r1;";
    in_several_orders(body, 1, 64, |words| assert_eq!(words[..32], words[32..64]));
}

#[test]
fn an_mbarrier_announces_async_copies() {
    let body = "setp.eq.u32 p0, t, 0; @p0 mbarrier.init.shared.b64 [s + 512], 64; bar.sync 0;
        mad.lo.u32 r0, t, 4, s;
        cp.async.ca.shared.global [r0], [own + 256], 4;
        cp.async.mbarrier.arrive.noinc.shared.b64 [s + 512];
        wait: mbarrier.test_wait.parity.shared.b64 p1, [s + 512], 0; @!p1 bra wait;
        xor.b32 r0, r0, 128; ld.shared.u32 r1, [r0]; st.global.u32 [own], r1;";
    in_several_orders(body, 1, 64, |words| assert_eq!((words[0], words[63]), (96, 95)));
}

#[test]
fn lanes_meet_at_a_warp_barrier_from_two_branches_and_a_block_barrier_skips_those_that_left() {
    let body = "setp.ge.u32 p0, t, 32; @p0 exit;
        mad.lo.u32 r0, t, 4, s; and.b32 r1, t, 1; setp.eq.u32 p1, r1, 0;
        @p1 bra even;
        st.shared.u32 [r0], 1; bar.warp.sync -1; ld.shared.u32 r2, [r0 + -4]; bra end;
        even: st.shared.u32 [r0], 2; bar.warp.sync -1; ld.shared.u32 r2, [r0 + 4];
        end: bar.sync 0; st.global.u32 [own], r2;";
    in_several_orders(body, 1, 96, |words| assert_eq!(words[30..33], [1, 2, 32]));
}
