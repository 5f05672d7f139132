//! The arithmetic that `mma` and `wgmma` share.
//!
//! Lane 4g + t holds neighbouring elements along k, as many as fill a register. For A, register r covers
//! row g + 8(r % 2) and the (r / 2)th stretch of k. Result i of a 16 x 8 block is at row g + 8(i / 2),
//! column 2t + i % 2.
//!
//! Products are summed in f32 to nearest. Tensor cores align and truncate, so last bits can differ.

use std::array::from_fn;

use super::Result;
use super::float::Mode;
use super::instruction::UNKNOWN;
use super::types::{Kind, Type};
use crate::float::Format;
use crate::machine::Lanes;

/// Turns packed elements into f32, which holds every operand type exactly.
#[derive(Clone)]
pub(super) enum Widen {
    F16,
    Bf16,
    Tf32,
    /// For elements of up to 8 bits.
    Table(Box<[f32; 256]>),
}

impl Widen {
    pub(super) fn new(ty: Type) -> Result<Self> {
        let value = |code: usize| {
            ty.format().map_or(ty.integer(code as u64) as f64, |format| format.decode(code as u64))
                as f32
        };
        Ok(match ty.format() {
            Some(Format::F16) => Self::F16,
            Some(Format::BF16) => Self::Bf16,
            Some(Format::TF32) => Self::Tf32,
            _ if ty.bits <= 8 && ty.kind != Kind::Bits => Self::Table(Box::new(from_fn(value))),
            _ => return Err(format!("{UNKNOWN} with these types")),
        })
    }

    /// Element i of each word goes to `into[i]`.
    #[inline(always)]
    pub(super) fn elements<const WORDS: usize, const N: usize>(
        &self,
        words: &[u32; WORDS],
        into: &mut [[f32; WORDS]; N],
    ) {
        #[inline(always)]
        fn each<const WORDS: usize, const N: usize>(
            words: &[u32; WORDS],
            into: &mut [[f32; WORDS]; N],
            widen: impl Fn(u32) -> f32,
        ) {
            for (i, values) in into.iter_mut().enumerate() {
                for (value, word) in values.iter_mut().zip(words) {
                    *value = widen(word >> (32 / N * i));
                }
            }
        }
        match self {
            Self::F16 => each(words, into, from_f16),
            Self::Bf16 => each(words, into, |bits| f32::from_bits(bits << 16)),
            Self::Tf32 => each(words, into, |bits| f32::from_bits(bits & !0x1fff)),
            Self::Table(table) => each(words, into, |bits| table[bits as usize & 0xff]),
        }
    }
}

/// One stretch of k of A, widened: for rows 0 to 7 and 8 to 15, each of the `N` elements of a register.
pub(super) type Stretch<const N: usize> = [[Lanes<f32>; N]; 2];

/// One stretch of k of B, widened: element i of thread t, for column c, is at `[i][8 t + c]`.
pub(super) type Columns<const N: usize> = [Lanes<f32>; N];

/// The product of A and B, as each lane's four results.
pub(super) fn product<const N: usize>(a: &[Stretch<N>], b: &[Columns<N>]) -> [Lanes<f32>; 4] {
    let sums = [0, 1].map(|half| {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx") {
            // SAFETY: the processor has just been found to have the feature.
            return unsafe { eight_rows_with_avx(a, half, b) };
        }
        eight_rows(a, half, b)
    });
    // Eight rows in order are the lanes' pairs of results in order.
    let mut results = [[0.0; 32]; 4];
    for (results, sums) in results.as_chunks_mut::<2>().0.iter_mut().zip(&sums) {
        for (lane, pair) in sums.as_flattened().as_chunks::<2>().0.iter().enumerate() {
            [results[0][lane], results[1][lane]] = *pair;
        }
    }
    results
}

/// Calls `add(g, a, b)` for each term of eight rows of a product, in the order of k.
#[inline(always)]
fn for_each_term<const N: usize>(
    a: &[Stretch<N>],
    half: usize,
    b: &[Columns<N>],
    mut add: impl FnMut(usize, f32, &[f32; 8]),
) {
    for (a, b) in a.iter().zip(b) {
        for (t, i) in (0..4 * N).map(|k| (k / N, k % N)) {
            for g in 0..8 {
                add(g, a[half][i][4 * g + t], &b[i].as_chunks().0[t]);
            }
        }
    }
}

fn eight_rows<const N: usize>(a: &[Stretch<N>], half: usize, b: &[Columns<N>]) -> [[f32; 8]; 8] {
    let mut rows = [[0.0; 8]; 8];
    for_each_term(a, half, b, |g, a, b| {
        rows[g] = from_fn(|column| rows[g][column] + a * b[column])
    });
    rows
}

/// The same operations in the same order, so the same bits. Compilers do not find this form themselves.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
fn eight_rows_with_avx<const N: usize>(
    a: &[Stretch<N>],
    half: usize,
    b: &[Columns<N>],
) -> [[f32; 8]; 8] {
    use std::arch::x86_64::*;
    let mut rows = [_mm256_setzero_ps(); 8];
    for_each_term(a, half, b, |g, a, b| {
        let b = _mm256_setr_ps(b[0], b[1], b[2], b[3], b[4], b[5], b[6], b[7]);
        rows[g] = _mm256_add_ps(rows[g], _mm256_mul_ps(_mm256_set1_ps(a), b));
    });
    // SAFETY: a vector is eight f32, and any bits are valid for both.
    unsafe { std::mem::transmute::<[__m256; 8], [[f32; 8]; 8]>(rows) }
}

#[inline]
fn from_f16(bits: u32) -> f32 {
    let moved = (bits & 0x7fff) << 13;
    let magnitude = match bits & 0x7c00 {
        0 => (bits & 0x3ff) as i32 as f32 / (1 << 24) as f32,
        0x7c00 => f32::from_bits(moved | 0x7f80_0000),
        _ => f32::from_bits(moved + ((127 - 15) << 23)),
    };
    f32::from_bits(magnitude.to_bits() | (bits & 0x8000) << 16)
}

/// `m16n8k16` as its three numbers.
pub(super) fn shape(modifier: &str) -> Option<[usize; 3]> {
    let (m, rest) = modifier.strip_prefix('m')?.split_once('n')?;
    let (n, k) = rest.split_once('k')?;
    Some([m.parse().ok()?, n.parse().ok()?, k.parse().ok()?])
}

/// How sums are added into accumulator registers.
#[derive(Clone, Copy)]
pub(super) struct Accumulate {
    pub(super) ty: Type,
    pub(super) saturates: bool,
}

impl Accumulate {
    /// How many results one register holds.
    pub(super) fn packing(self) -> usize {
        (32 / self.ty.bits as usize).max(1)
    }

    /// `held` plus `sums`, which are as many as one register holds.
    #[inline]
    pub(super) fn add(self, held: &Lanes<u32>, sums: &[Lanes<f32>]) -> Lanes<u32> {
        match self.ty.format() {
            Some(Format::F32) => {
                let mut totals = *held;
                for (total, sum) in totals.iter_mut().zip(&sums[0]) {
                    *total = (f32::from_bits(*total) + sum).to_bits();
                }
                totals
            }
            Some(format) => from_fn(|lane| {
                let half = |i: usize| {
                    Mode::plain(format).write(
                        (f64::from(from_f16(held[lane] >> (16 * i))) + f64::from(sums[i][lane]))
                            .into(),
                    )
                };
                (half(1) << 16 | half(0)) as u32
            }),
            None if self.saturates => {
                from_fn(|lane| (held[lane] as i32).saturating_add(sums[0][lane] as i32) as u32)
            }
            None => from_fn(|lane| held[lane].wrapping_add_signed(sums[0][lane] as i32)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_product_has_the_same_bits_on_any_processor() {
        let value = |index: usize| (index as f32 * 0.7).sin();
        let a: [Stretch<2>; 2] = from_fn(|s| {
            from_fn(|half| from_fn(|i| from_fn(|lane| value(((s * 2 + half) * 2 + i) * 32 + lane))))
        });
        let b: [Columns<2>; 2] =
            from_fn(|s| from_fn(|i| from_fn(|at| value(300 + (s * 2 + i) * 32 + at))));
        let results = product(&a, &b);
        for (i, lane) in (0..4).flat_map(|i| (0..32).map(move |lane| (i, lane))) {
            assert_eq!(results[i][lane], eight_rows(&a, i / 2, &b)[lane / 4][lane % 4 * 2 + i % 2]);
        }
    }

    #[test]
    fn every_f16_widens_exactly() {
        for bits in 0..=0xffff {
            let (quick, general) = (f64::from(from_f16(bits)), Format::F16.decode(bits.into()));
            assert!(quick.to_bits() == general.to_bits() || quick.is_nan() && general.is_nan());
        }
    }
}
