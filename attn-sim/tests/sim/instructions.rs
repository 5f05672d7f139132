//! Instructions on values worked out from the PTX manual. Each case leaves its answer in `r0`, and is
//! also given to ptxas, so that it is known to be real PTX.

use std::process::Command;

use attn_sim::Machine;

use crate::{kernel, launch};

/// The answer is the one in lane 5 of a full warp.
fn check(cases: &[(&str, u32)]) {
    check_on("sm_100", cases);
}

fn check_on(target: &str, cases: &[(&str, u32)]) {
    let program = |body: &str| kernel(target, &format!("{body}\nst.global.u32 [own], r0;"));
    let outcome = Machine::with("b200").run_test(|| {
        let wrong: Vec<_> = (cases.iter().map(|&(body, expected)| {
            (body, launch(&program(body), 1, 32).map(|words| words[5]), expected)
        }))
        .filter(|(_, got, expected)| *got != Ok(*expected))
        .collect();
        assert!(wrong.is_empty(), "{wrong:#x?}");
    });
    if outcome.is_some() {
        let all: String = cases.iter().map(|(body, _)| format!("{{ {body} }}\n")).collect();
        assert_assembles(target, &program(&all));
    }
}

pub(crate) fn assert_assembles(target: &str, ptx: &str) {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("all.ptx"), ptx).unwrap();
    let (_, ptxas) = xtask::tools::assemblers().unwrap().pop().unwrap();
    let output = Command::new(ptxas)
        .args(["-arch", target, "all.ptx"])
        .current_dir(&folder)
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

const fn signed(value: i32) -> u32 {
    value as u32
}

#[test]
fn integer_arithmetic() {
    check(&[
        ("add.sat.s32 r0, 0x7fffffff, t;", 0x7fff_ffff),
        ("sub.u32 r0, t, 7;", signed(-2)),
        ("mul.hi.s32 r0, -2, 0x40000000;", signed(-1)),
        ("mul.hi.u32 r0, -2, 0x40000000;", 0x3fff_ffff),
        ("mul.hi.u64 d0, -1, -1; cvt.u32.u64 r0, d0;", signed(-2)),
        ("mul.wide.s16 r0, -300, 300;", signed(-90_000)),
        ("mad.wide.u32 d0, -1, 2, 2; mov.b64 {_, r0}, d0;", 2),
        ("mul24.hi.u32 r0, 0x1800000, 0x800000;", 1 << 30),
        ("div.s32 r0, -7, 2;", signed(-3)),
        ("rem.s32 r0, -7, 2;", signed(-1)),
        ("add.u16 h0, 0xffff, 3; cvt.u32.u16 r0, h0;", 2),
        ("min.s16 h0, -1, 3; cvt.s32.s16 r0, h0;", signed(-1)),
        ("max.u16 h0, -1, 3; cvt.u32.u16 r0, h0;", 0xffff),
        ("mov.b32 r1, 0x0001ffff; add.s16x2 r0, r1, r1;", 0x0002_fffe),
        ("max.relu.s32 r0, -4, -9;", 0),
        ("abs.s32 r0, -5; neg.s32 r0, r0;", signed(-5)),
        ("sad.s32 r0, -2, 3, 10;", 15),
        ("dp4a.s32.u32 r0, 0x01ff0203, 0xff020304, 1;", 1 + 255 - 2 + 6 + 12),
        ("dp2a.hi.s32.s32 r0, 0xffff0002, 0x03040000, 0;", 5),
        ("add.cc.u32 r1, -1, t; addc.u32 r0, 1, 1;", 3),
        ("sub.cc.u32 r1, 1, t; subc.u32 r0, 9, 1;", 7),
        ("mad.lo.cc.u32 r1, -1, -1, -1; madc.hi.u32 r0, -1, -1, 0;", signed(-1)),
    ]);
}

/// Registers of one width take a quicker path than literals of 16 bits and results that are wider.
#[test]
fn narrow_registers_wrap_and_widen_by_their_sign() {
    let cases = [
        ("add.s16 h0, h1, h2; cvt.u32.u16 r0, h0;", 0xfffd),
        ("sub.s16 h0, h2, h1; cvt.u32.u16 r0, h0;", 7),
        ("mul.lo.s16 h0, h1, h1; cvt.u32.u16 r0, h0;", 25),
        ("not.b16 h0, h2; cvt.u32.u16 r0, h0;", 0xfffd),
        ("shl.b16 h0, h1, t; cvt.u32.u16 r0, h0;", 0xff60),
        ("shr.u16 h0, h1, t; cvt.u32.u16 r0, h0;", 0x07ff),
        ("mul.wide.s16 r0, h1, h2;", signed(-10)),
        ("mul.wide.u16 r0, h1, h2;", 0x1_fff6),
        ("mad.wide.s16 r0, h1, h2, t;", signed(-5)),
        ("mul24.lo.s32 r0, 0x1ffffff, t;", signed(-5)),
        ("mul24.lo.u32 r0, 0x1000001, t;", 5),
        ("shr.u32 r0, -1, 64;", 0),
    ]
    .map(|(body, answer)| (format!("mov.b16 h1, -5; mov.b16 h2, 2; {body}"), answer));
    check(&cases.each_ref().map(|(body, answer)| (body.as_str(), *answer)));
}

#[test]
fn bits() {
    check(&[
        ("shl.b32 r0, t, 32;", 0),
        ("shr.s32 r0, -8, 40;", signed(-1)),
        ("shr.s16 h0, -8, 1; cvt.u32.u16 r0, h0;", 0xfffc),
        ("shf.l.wrap.b32 r0, 0xa0000000, 1, 36;", 0x1a),
        ("shf.r.clamp.b32 r0, 1, 7, 36;", 7),
        ("lop3.b32 r0, 0xf0, 0xcc, 0xaa, 0x6a;", 0x6a),
        ("cnot.b32 r0, t;", 0),
        ("popc.b64 r0, -2;", 63),
        ("clz.b32 r0, t;", 29),
        ("brev.b32 r0, t;", 0xa000_0000),
        ("bfind.s32 r0, -6;", 2),
        ("bfind.shiftamt.u32 r0, 0;", u32::MAX),
        ("bfe.s32 r0, 0xa0, 5, 3;", signed(-3)),
        ("bfe.s32 r0, 0x80000000, 30, 8;", signed(-2)),
        ("bfi.b32 r0, t, 0xffff, 4, 8;", 0xf05f),
        ("bmsk.clamp.b32 r0, 4, 3;", 0x70),
        ("szext.wrap.s32 r0, t, 3;", signed(-3)),
        ("fns.b32 r0, 0xaaaaaaaa, 2, 2;", 5),
        ("prmt.b32 r0, 0x33221100, 0x87665544, 0x1f47;", 0x11ff_4487),
        ("prmt.b32.b4e r0, 0x33221100, 0x77665544, 1;", 0x6677_0011),
        ("mov.b32 {h0, h1}, 0x12345678; mov.b32 r0, {h1, h0};", 0x5678_1234),
    ]);
}

#[test]
fn floating_point() {
    check(&[
        ("add.rp.f32 r0, 1.0, 1e-20;", 0x3f80_0001),
        ("fma.rz.f32 r0, 1.0, 1.0, -1e-20;", 0x3f7f_ffff),
        ("mul.ftz.f32 r0, 0f00800000, 0.5;", 0),
        ("mul.f32 r0, 0f00800000, 0.5;", 0x0040_0000),
        ("add.sat.f32 r0, 0.75, 0.75;", 0x3f80_0000),
        ("sub.f32 r0, 0f7F800000, 0f7F800000;", 0x7fff_ffff),
        ("div.rm.f32 r0, 1.0, 3.0;", 0x3eaa_aaaa),
        ("max.f32 r0, 0f7FC00000, -1.0;", 0xbf80_0000),
        ("max.NaN.f32 r0, 0f7FC00000, -1.0;", 0x7fff_ffff),
        ("min.f32 r0, 0.0, 0f80000000;", 0x8000_0000),
        ("max.f32 r0, 1.0, 4.0, 2.0;", 0x4080_0000),
        ("max.f32 r0, 0f7FC00000, 0f80000000, 0.0;", 0),
        ("min.abs.f32 r0, -3.0, 2.0, -1.0;", 0x3f80_0000),
        ("max.NaN.f32 r0, 1.0, 2.0, 0f7FC00000;", 0x7fff_ffff),
        ("max.xorsign.abs.f32 r0, -1.0, 2.0;", 0xc000_0000),
        ("copysign.f32 r0, -1.0, 2.0;", 0xc000_0000),
        ("ex2.approx.ftz.f32 r0, -140.0;", 0),
        ("lg2.approx.f32 r0, 8.0;", 0x4040_0000),
        ("rsqrt.approx.f32 r0, 0.25;", 0x4000_0000),
        ("tanh.approx.f32 r0, 0fFF800000;", 0xbf80_0000),
        ("sqrt.rn.f64 d0, 2.0; cvt.rn.f32.f64 r0, d0;", 0x3fb5_04f3),
        ("mov.b32 r1, 0x3c00c000; fma.rn.relu.f16x2 r0, r1, r1, r1;", 0x4000_4000),
        ("mov.b32 r1, 0x3f80c000; mul.rn.bf16x2 r0, r1, r1;", 0x3f80_4080),
        ("mov.b32 r1, 0x3c00c000; ex2.approx.f16x2 r0, r1; neg.f16x2 r0, r0;", 0xc000_b400),
        (
            "mov.b64 d0, {0f3F800000, 0f40400000}; fma.rn.f32x2 d1, d0, d0, d0; mov.b64 {r1, r0}, d1;",
            0x4140_0000,
        ),
        (
            "mov.b64 d0, {0f3F800000, 0f40400000}; mov.b64 d1, {0f40800000, 0f00000000}; sub.f32x2 d0, d0, d1; mov.b64 {r0, r1}, d0;",
            0xc040_0000,
        ),
        (
            "mov.b64 d0, {0f3F800000, 0f00800000}; mov.b64 d1, {0f3F000000, 0f3F000000}; mul.ftz.f32x2 d0, d0, d1; mov.b64 {r1, r0}, d0;",
            0,
        ),
        ("testp.subnormal.f32 p0, 0f00000001; selp.u32 r0, 1, 0, p0;", 1),
    ]);
}

#[test]
fn comparison_and_conversion() {
    check(&[
        ("setp.ne.f32 p0, 0f7FC00000, 1.0; selp.u32 r0, 1, 0, p0;", 0),
        ("setp.neu.f32 p0, 0f7FC00000, 1.0; selp.u32 r0, 1, 0, p0;", 1),
        ("setp.lt.s32 p2, -1, t; setp.lo.and.u32 p0|p1, -1, t, p2; selp.u32 r0, 1, 0, p1;", 1),
        ("set.gt.f32.s32 r0, t, -1;", 0x3f80_0000),
        ("mov.b32 r1, 0x3c000000; mov.b32 r2, 0; set.gt.u32.f16x2 r0, r1, r2;", 0xffff_0000),
        ("slct.u32.f32 r0, 1, 2, 0f80000000;", 1),
        ("cvt.rni.s32.f32 r0, 2.5;", 2),
        ("cvt.rmi.s32.f32 r0, -2.5;", signed(-3)),
        ("cvt.rzi.u32.f32 r0, -2.5;", 0),
        ("cvt.rni.sat.s8.f32 r0, -300.0;", signed(-128)),
        ("cvt.rpi.f32.f32 r0, 1.25;", 0x4000_0000),
        ("cvt.sat.u8.s32 r0, 300;", 255),
        ("mov.u32 r1, 0x1f0; cvt.s32.s8 r0, r1;", signed(-16)),
        ("cvt.rz.f32.u64 r0, -1;", 0x5f7f_ffff),
        ("cvt.rn.f16x2.f32 r0, 65520.0, 1.0;", 0x7c00_3c00),
        ("cvt.rn.satfinite.relu.f16x2.f32 r0, 65520.0, -1.0;", 0x7bff_0000),
        ("cvt.rz.bf16.f32 h0, 0f3F80FFFF; cvt.f32.bf16 r0, h0;", 0x3f80_0000),
        ("cvt.rna.tf32.f32 r0, 0f3F801000;", 0x3f80_2000),
        ("cvt.rn.satfinite.e5m2x2.f32 h0, 1e9, 1.0; cvt.rn.f16x2.e5m2x2 r0, h0;", 0x7b00_3c00),
        ("cvt.pack.sat.s8.s32.b32 r0, 300, -2, 0x1234;", 0x1234_7ffe),
    ]);
}

#[test]
fn memory_and_atomics() {
    check(&[
        ("st.global.u8 [own], 0x80; ld.global.nc.L1::no_allocate.s8 r0, [own];", signed(-128)),
        ("ld.global.v2.u64 {d0, d1}, [buffer + 16]; mov.b64 {_, r0}, d1;", 7),
        (
            "cvta.shared.u64 d0, memory; mad.wide.u32 d0, t, 4, d0; st.u32 [d0], 9; isspacep.shared p0, d0; @p0 ld.u32 r0, [d0];",
            9,
        ),
        (
            ".local .align 4 .b8 frame[8]; st.local.u32 [frame + 4], t; cvta.local.u64 d0, frame; ld.u32 r0, [d0 + 4];",
            5,
        ),
        (
            "red.global.add.u32 [buffer + 512], t; bar.warp.sync -1; ld.global.u32 r0, [buffer + 512];",
            128 + 496,
        ),
        ("atom.global.inc.u32 r1, [own], 5; ld.global.u32 r0, [own];", 0),
        ("atom.global.cas.b32 r1, [own], 5, 77; atom.global.cas.b32 r0, [own], 5, 88;", 77),
        (
            "st.global.f32 [own], 1.5; red.global.add.f32 [own], 0.5; ld.global.u32 r0, [own];",
            0x4000_0000,
        ),
        (
            "st.shared.u32 [s], 0; bar.sync 0; sub.s32 r1, 0, t; red.shared.min.s32 [s], r1; bar.sync 0; ld.shared.u32 r0, [s];",
            signed(-31),
        ),
        (
            "mad.lo.u32 r1, t, 8, s; cp.async.ca.shared.global [r1], [buffer + 8], 8, 4; cp.async.wait_all; ld.shared.v2.u32 {r0, r2}, [r1]; add.u32 r0, r0, r2;",
            2,
        ),
    ]);
}

#[test]
fn across_a_warp() {
    check(&[
        ("shfl.sync.up.b32 r0, t, 2, 0, -1;", 3),
        ("shfl.sync.down.b32 r0|p0, t, 4, 0x181f, -1; @!p0 add.u32 r0, r0, 100;", 105),
        ("shfl.sync.bfly.b32 r0, t, 3, 31, -1;", 6),
        ("shfl.sync.idx.b32 r0, t, 2, 0x1c1f, -1;", 6),
        ("setp.lt.u32 p0, t, 4; vote.sync.ballot.b32 r0, !p0, -1;", !15),
        (
            "setp.lt.u32 p0, t, 16; selp.b32 r1, 0xffff, 0xffff0000, p0; vote.sync.all.pred p1, p0, r1; selp.u32 r0, 1, 0, p1;",
            1,
        ),
        ("and.b32 r1, t, 3; match.any.sync.b32 r0, r1, -1;", 0x2222_2222),
        ("redux.sync.add.u32 r0, t, -1;", 496),
        ("elect.sync r0|p0, -1;", 0),
        ("setp.gt.u32 p0, t, 7; @p0 bra skip; activemask.b32 r0; skip:", 0xff),
        ("mov.u32 r0, %lanemask_le;", 0x3f),
        ("setp.lt.u32 p0, t, 9; bar.red.popc.u32 r0, 0, p0;", 9),
        (
            "mad.lo.u32 r1, t, 0x20002, 0x10000; movmatrix.sync.aligned.m8n8.trans.b16 r0, r1;",
            25 << 16 | 17,
        ),
        (
            "and.b32 r1, t, 1; list: .branchtargets even, odd; brx.idx r1, list; even: mov.u32 r0, 10; bra end; odd: mov.u32 r0, 11; end:",
            11,
        ),
        (
            "mov.b32 r1, 0f40000000; mov.b32 r2, 0; mma.sync.aligned.m16n8k4.row.col.f32.tf32.tf32.f32 {r0, r3, r4, r5}, {r1, r1}, {r1}, {r1, r2, r2, r2};",
            0x4190_0000,
        ),
        (
            "mov.b32 r1, -1; mma.sync.aligned.m8n8k16.row.col.s32.s8.u8.s32 {r0, r3}, {r1}, {r1}, {t, t};",
            signed(5 - 16 * 255),
        ),
    ]);
}

#[test]
fn float_reductions_across_a_warp() {
    let of_lanes = |modifiers: &str| {
        format!(
            "cvt.rn.f32.u32 r1, t; sub.f32 r1, r1, 0f41a00000; setp.eq.u32 p0, t, 9; @p0 mov.b32 r1, 0x7fc00001; \
             redux.sync.max{modifiers}.f32 r0, r1, -1;"
        )
    };
    let cases = [("", 11f32.to_bits()), (".abs", 20f32.to_bits()), (".NaN", 0x7fff_ffff)]
        .map(|(modifiers, answer)| (of_lanes(modifiers), answer));
    check_on("sm_100a", &cases.each_ref().map(|(body, answer)| (body.as_str(), *answer)));
}

#[test]
fn functions_and_module_variables() {
    let prelude = ".address_size 64
        .const .align 4 .u32 table[3] = {10, 20, 30};
        .func (.param .b32 result) pick(.param .b32 index) {
            .reg .b32 r<2>; .reg .b64 at; .reg .pred far;
            ld.param.b32 r0, [index];
            st.param.b32 [result], 0;
            setp.gt.u32 far, r0, 2;
            @far ret;
            mov.u64 at, table; mad.wide.u32 at, r0, 4, at; ld.const.u32 r1, [at];
            st.param.b32 [result], r1;
        }";
    let body = "{ .param .b32 a; .param .b32 b; st.param.b32 [a], t; call.uni (b), pick, (a); ld.param.b32 r0, [b]; } st.global.u32 [own], r0;";
    Machine::with("l4").run_test(|| {
        assert_eq!(
            launch(&kernel("sm_80", body).replace(".address_size 64", prelude), 1, 4).unwrap()[..5],
            [10, 20, 30, 0, 4]
        );
    });
}

#[test]
fn microscaling_conversions() {
    let to_e2m1 = |modifiers: &str, values: &str| {
        format!(
            "{{ .reg .b8 b; cvt.rn.satfinite{modifiers}.e2m1x2.f32 b, {values}; mov.b32 r0, {{b, b, b, b}}; }}"
        )
    };
    let from_e2m1 = |modifiers: &str| {
        format!(
            "{{ .reg .b8 b<2>; mov.b16 {{b0, b1}}, 0xf1; cvt.rn{modifiers}.f16x2.e2m1x2 r0, b0; }}"
        )
    };
    let to_ue8m0 = |modifiers: &str, values: &str| {
        format!("cvt.{modifiers}.ue8m0x2.f32 h0, {values}; cvt.u32.u16 r0, h0;")
    };
    let cases = [
        (to_e2m1("", "0.25, 0.75"), 0x0202_0202),
        (to_e2m1("", "-2.5, 5.0"), 0xc6c6_c6c6),
        (to_e2m1("", "1.26, 3.5"), 0x3636_3636),
        (to_e2m1("", "0fFFC00000, 0fFF800000"), 0x7f7f_7f7f),
        (to_e2m1(".relu", "5.1, -1.0"), 0x7070_7070),
        (from_e2m1(""), 0xc600_3800),
        (from_e2m1(".relu"), 0x0000_3800),
        (to_ue8m0("rz", "3.0, 0.0"), 0x8000),
        (to_ue8m0("rp", "3.0, 2.0"), 0x8180),
        (to_ue8m0("rp", "0f00400000, 0f00400001"), 0x0001),
        (to_ue8m0("rp.satfinite", "0f7F7FFFFF, 0f7FC00000"), 0xfeff),
        (
            "mov.b32 r1, 0x40403f80; cvt.rp.ue8m0x2.bf16x2 h0, r1; cvt.u32.u16 r0, h0;".into(),
            0x817f,
        ),
        ("mov.b16 h0, 0x8000; cvt.rn.bf16x2.ue8m0x2 r0, h0;".into(), 0x4000_0040),
    ];
    check_on("sm_100a", &cases.each_ref().map(|(body, answer)| (body.as_str(), *answer)));
}
