//! `api/rules.txt`, which holds every id that a rule has had. Scripts and logs match on them, so an id is never
//! renamed or reused: the line of a rule that is lifted stays, with ` retired` at its end.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use attn_spec::cudnn;
use attn_spec::rules::{built_in, preferences};
use attn_spec::text::list;
use xtask::root;

pub(crate) fn check() -> Result<()> {
    let text = read()?;
    let new = unlisted(&text, &in_use())?;
    ensure!(
        new.is_empty(),
        "if these ids are to stay for good, run `cargo xtask list-api`: {}",
        list(new)
    );
    Ok(())
}

pub(crate) fn extend() -> Result<()> {
    let text = read()?;
    let lines: BTreeSet<&str> = text.lines().chain(unlisted(&text, &in_use())?).collect();
    let text: String = lines.iter().map(|line| format!("{line}\n")).collect();
    attn_build::files::write_whole(&path(), text.as_bytes())?;
    Ok(())
}

fn path() -> PathBuf {
    root().join("api/rules.txt")
}

fn read() -> Result<String> {
    fs::read_to_string(path()).with_context(|| format!("cannot read {}", path().display()))
}

fn in_use() -> BTreeSet<&'static str> {
    let of_cudnn = cudnn::rules().iter().map(|(entry, _)| entry);
    let entries = built_in().iter().chain(preferences()).chain(of_cudnn);
    entries.map(|entry| &*entry.rule.id).chain(attn_spec::ORDERING_IDS).collect()
}

/// The ids in use that `listing` lacks. Fails if they break what it promises.
fn unlisted<'a>(listing: &str, in_use: &BTreeSet<&'a str>) -> Result<Vec<&'a str>> {
    let mut new = in_use.clone();
    for line in listing.lines() {
        match line.strip_suffix(" retired") {
            Some(id) if in_use.contains(id) => {
                bail!("the id `{id}` is retired; give the rule another")
            }
            None if !new.remove(line) => bail!(
                "no rule has the id `{line}` any more; an id is never renamed, and if the rule is lifted, \
                 add ` retired` to its line in api/rules.txt"
            ),
            _ => {}
        }
    }
    Ok(new.into_iter().collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_rule_id_is_listed() {
        check().unwrap();
    }

    #[test]
    fn an_id_can_be_added_or_retired_and_not_renamed_or_reused() {
        let judge = |ids: &[&'static str]| {
            unlisted("kept\nlifted retired\n", &ids.iter().copied().collect())
                .map_err(|error| error.to_string())
        };
        assert_eq!(judge(&["kept"]), Ok(vec![]));
        assert_eq!(judge(&["kept", "added"]), Ok(vec!["added"]));
        assert!(judge(&["renamed"]).unwrap_err().contains("no rule has the id `kept`"));
        assert!(judge(&["kept", "lifted"]).unwrap_err().contains("`lifted` is retired"));
    }
}
