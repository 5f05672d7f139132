//! Dropout's mask, one weight at a time.

use crate::request::Dropout;

/// Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011).
fn philox(counter: [u32; 4], key: [u32; 2]) -> [u32; 4] {
    (0..10u32).fold(counter, |[a, b, c, d], round| {
        let (first, second) = (u64::from(a) * 0xd251_1f53, u64::from(c) * 0xcd9e_8d57);
        let key0 = key[0].wrapping_add(round.wrapping_mul(0x9e37_79b9));
        let key1 = key[1].wrapping_add(round.wrapping_mul(0xbb67_ae85));
        [
            (second >> 32) as u32 ^ b ^ key0,
            second as u32,
            (first >> 32) as u32 ^ d ^ key1,
            first as u32,
        ]
    })
}

/// What one weight is multiplied by. `stream` numbers the heads across the batch.
pub(super) fn gain(dropout: Dropout, stream: usize, query: usize, key: usize) -> f64 {
    let settings = dropout.to_param();
    // A draw serves queries 8 apart, and pairs of keys 8 apart, within a block of 16 by 16.
    let (keys, queries) = (key / 16 * 4 + key % 8 / 2, query / 16 * 8 + query % 8);
    let counter = [keys as u32, queries as u32, stream as u32, settings.offset];
    let word = philox(counter, [settings.key0, settings.key1])[query / 8 % 2 * 2 + key / 8 % 2];
    let draw = (word >> (16 * (key % 2))) & 0xffff;
    if draw << 16 >= settings.threshold { settings.gain.into() } else { 0.0 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn philox_gives_the_known_answers_of_its_authors() {
        assert_eq!(philox([0; 4], [0; 2]), [0x6627_e8d5, 0xe169_c58d, 0xbc57_ac4c, 0x9b00_dbd8]);
        assert_eq!(
            philox([u32::MAX; 4], [u32::MAX; 2]),
            [0x408f_276d, 0x41c8_3b0e, 0xa20b_c7c6, 0x6d54_51fd]
        );
    }

    #[test]
    fn masks_keep_the_mean_and_differ_with_seed_offset_and_head() {
        let mask = |seed, offset, stream| -> Vec<f64> {
            let dropout = Dropout { probability: 0.25, seed, offset };
            (0..200 * 200).map(|i| gain(dropout, stream, i / 200, i % 200)).collect()
        };
        let first = mask(1, 0, 0);
        assert!((first.iter().sum::<f64>() / 40_000.0 - 1.0).abs() < 0.01);
        for other in [mask(2, 0, 0), mask(1, 1, 0), mask(1, 1 << 32, 0), mask(1, 0, 1)] {
            let both_dropped = first.iter().zip(other).filter(|&(&a, b)| a + b == 0.0).count();
            assert!(both_dropped.abs_diff(2500) < 200, "{both_dropped}");
        }
    }
}
