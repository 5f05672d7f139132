use attn_spec::{Entry, Interface};

use super::{Counts, KERNELS, Transcript, requests, selector};
use crate::request::Splits;

#[test]
fn the_interface_is_the_one_on_record() {
    let mut seen = Transcript::default();
    let header = attn_spec::params::header();
    seen.parameters.extend(header.lines().filter(|line| !line.trim_start().starts_with("//")));
    seen.schedule.extend(Entry::ALL.map(|(_, suffix)| suffix));
    for keys in KERNELS {
        let (selector, config) = selector(keys);
        // Automatic splits are the host's own choice, and no part of the interface.
        for (sequences, q_tokens, splits) in
            [(1, 700, Splits::Size(256)), (3, 300, Splits::Count(2)), (40, 2, Splits::Count(1))]
        {
            let counts = Counts { sequences, q_tokens, kv_tokens: 333, heads: 6, kv_heads: 2 };
            for request in requests(&config, counts, splits).unwrap() {
                seen.call(&selector, &request).unwrap();
            }
        }
    }
    let of_other_calls = [Entry::Merge, Entry::MergeBackward, Entry::Append, Entry::Copy];
    for (entry, _) in Entry::ALL.into_iter().filter(|(entry, _)| !of_other_calls.contains(entry)) {
        assert!(seen.schedule.contains(&format!("\n{entry:?} ")), "no call launches {entry:?}");
    }

    let digest = |text: &str| blake3::hash(text.as_bytes()).to_hex()[..16].to_owned();
    let found = Interface {
        number: Interface::CURRENT,
        parameters: digest(&seen.parameters),
        workspace: digest(&seen.workspace),
        tensor_maps: digest(&seen.tensor_maps),
        schedule: digest(&seen.schedule),
    };
    assert_eq!(
        found,
        Interface::current(),
        "kernels are now launched differently: put the left in `Interface::current`, and raise its \
         number if the right was released"
    );
}
