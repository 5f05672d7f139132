//! The listings in `api/`, which hold every public item as rustdoc shows it. A line that goes is a break.
//!
//! They are read from the HTML, because rustdoc's JSON needs a nightly compiler.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use regex_lite::Regex;
use xtask::{cargo, files, root, run, target};

use crate::apart;

type Lines = BTreeSet<String>;

pub(crate) fn check() -> Result<()> {
    for (path, listed, public) in listings()? {
        let [gone, new] =
            [(&listed, &public), (&public, &listed)].map(|(a, b)| text(a.difference(b)));
        ensure!(gone.is_empty(), "this breaks programs; {} promises:\n{gone}", path.display());
        ensure!(
            new.is_empty(),
            "if this is to stay public for good, run `cargo xtask list-api`:\n{new}"
        );
    }
    Ok(())
}

pub(crate) fn extend() -> Result<()> {
    for (path, listed, public) in listings()? {
        attn_build::files::write_whole(&path, text(listed.union(&public)).as_bytes())?;
    }
    Ok(())
}

fn text<'a>(lines: impl Iterator<Item = &'a String>) -> String {
    lines.map(|line| format!("{line}\n")).collect()
}

/// Each file, with its lines and with what is public now.
fn listings() -> Result<Vec<(PathBuf, Lines, Lines)>> {
    let documentation = [
        cargo("doc --locked --workspace --no-deps --lib"),
        apart::candle_cargo("doc --locked --no-deps")?,
    ];
    for mut command in documentation {
        run(command.env("RUSTDOCFLAGS", "-D warnings"))?;
    }
    let crates =
        [(target(), "attn"), (target(), "attn_build"), (apart::target_folder(), "attn_candle")];
    let listing = |(folder, name): (PathBuf, &str)| {
        let path = root().join(format!("api/{name}.txt"));
        let listed =
            fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))?;
        Ok((
            path,
            listed.lines().map(String::from).collect(),
            public(&folder.join("doc").join(name))?,
        ))
    };
    crates.into_iter().map(listing).collect()
}

/// A line for each declaration, method, variant, field and trait impl, after the path of its page.
fn public(folder: &Path) -> Result<Lines> {
    let header = Regex::new(
        r#"(?s)<pre class="rust item-decl">(.*?)</pre>|(?:class="code-header"|class="structfield[^>]*|id="reexport\.[^>]*)>(.*?)</(?:h3|h4|dt|code)>"#,
    )?;
    // Methods of trait impls say nothing that the impl does not.
    let unwanted = Regex::new(
        r#"(?s)<h2 id="(blanket-implementations|implementors|foreign-impls|deref-methods|aliased-type)[^"]*".*|<section id="method\.[^"]*" class="method trait-impl">.*?</section>"#,
    )?;
    let (tag, incidental) = (
        Regex::new("<[^>]*>")?,
        Regex::new(
            r"\b(Freeze|Unpin|UnsafeUnpin|UnwindSafe|RefUnwindSafe|StructuralPartialEq) for|> !|^impl !",
        )?,
    );
    let mut lines = Lines::new();
    for path in files(folder, "html")? {
        let page = fs::read_to_string(&path)?;
        let name = path.strip_prefix(folder)?.with_extension("").display().to_string();
        for found in header.captures_iter(&unwanted.replace_all(&page, "")) {
            let html = found
                .get(1)
                .or(found.get(2))
                .map_or("", |part| part.as_str())
                .replace("<div", " <div");
            let entities = [
                ("&lt;", "<"),
                ("&gt;", ">"),
                ("&#39;", "'"),
                ("&quot;", "\""),
                ("&amp;", "&"),
                ("§", ""),
            ];
            let plain = entities
                .iter()
                .fold(tag.replace_all(&html, "").into_owned(), |text, (from, to)| {
                    text.replace(from, to)
                });
            let mut line = plain.split_whitespace().collect::<Vec<_>>().join(" ");
            // Variants, fields and trait items have lines of their own, so that adding one is no break.
            if found.get(1).is_some() {
                line.truncate(line.find(" {").unwrap_or(line.len()));
            }
            if !incidental.is_match(&line) {
                lines.insert(format!("{name}: {}", line.replace("( ", "(").replace(", )", ")")));
            }
        }
    }
    Ok(lines)
}
