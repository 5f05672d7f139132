//! A paged call with a window, in which one page that some queries see is missing, and those behind the window are freed.

use safetensors::Dtype;

use crate::tensors::Input;

/// The options of its kernel.
pub(crate) const KEYS: &str = "dtype: f16, head_dim: 64, mask: window, layout: paged";
const HEADS: usize = 7;

/// The queries stand at the keys from 360, and each sees 101. V is its key's page, of 4 keys.
pub(crate) fn input() -> Input {
    let (queries, pages) = (40, 100);
    let table = |page: usize| if page < 64 || page == 95 { -1.0 } else { page as f64 };
    let cache = |x: usize| if x / 256 < 65 { f64::NAN } else { (x / 256) as f64 };
    Input::default()
        .with("q", Dtype::F16, &[queries, HEADS, 64], |_| 0.0)
        .with("k", Dtype::F16, &[pages, 4, 1, 64], cache)
        .with("v", Dtype::F16, &[pages, 4, 1, 64], cache)
        .with_starts("cu_seqlens_q", &[0, 40])
        .with_starts("kv_lens", &[400])
        .with("block_table", Dtype::I32, &[1, pages], table)
        .with_option("window_left", "100")
        .with_option("window_right", "0")
}

#[track_caller]
pub(crate) fn assert_only_its_rows_are_nan(out: &[f64]) {
    for (token, row) in out.chunks(HEADS * 64).enumerate() {
        let mean = (260 + token..=360 + token).map(|key| (key / 4) as f64).sum::<f64>() / 101.0;
        let is_right =
            |x: &f64| if 360 + token < 380 { (x - mean).abs() < 0.07 } else { x.is_nan() };
        assert!(row.iter().all(is_right), "query {token}: {}", row[0]);
    }
}
