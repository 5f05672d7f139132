//! Small helpers for reading names and writing messages.

use std::fmt::{self, Display};

/// Text that does not spell what it should.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ParseError(pub(crate) String);

impl Display for ParseError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for ParseError {}

/// The form in which names are compared: lower case, without spaces, and with `_` for `-`.
pub fn normalise(name: &str) -> String {
    name.chars()
        .filter(|c| !c.is_whitespace())
        .map(|c| if c == '-' { '_' } else { c.to_ascii_lowercase() })
        .collect()
}

/// The user's own text, made fit for one line of a message.
pub fn quote(text: &str) -> String {
    const LONGEST: usize = 80;
    let shown: String = text.chars().take(LONGEST).collect();
    let cut = if shown.len() < text.len() { "..." } else { "" };
    format!("`{}{cut}`", one_line(&shown))
}

/// `text` with every line break and other control character turned into a space.
pub fn one_line(text: &str) -> String {
    text.trim().replace(char::is_control, " ")
}

/// The choice that `word` is most likely a slip for.
pub fn closest<'a>(word: &str, choices: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word: String = normalise(word).chars().take(64).collect();
    choices
        .into_iter()
        .map(|choice| (strsim::damerau_levenshtein(&word, &normalise(choice)), choice))
        .filter(|&(distance, choice)| {
            distance <= choice.len().div_ceil(3) || (choice.len() > 3 && word.starts_with(choice))
        })
        .min_by_key(|&(distance, _)| distance)
        .map(|(_, choice)| choice)
}

/// Says that `word` is no known `kind`, and what would be.
pub fn unknown(kind: &str, word: &str, choices: &[&str]) -> ParseError {
    let hint = match closest(word, choices.iter().copied()) {
        Some(choice) => format!("did you mean `{choice}`?"),
        None => format!("expected one of: {}", list(choices)),
    };
    ParseError(format!("unknown {kind} {}; {hint}", quote(word)))
}

/// The items with commas between them.
pub fn list<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

/// The items without repeats, in the order of their first appearance. For short lists.
pub fn distinct<T: PartialEq>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut seen = Vec::new();
    for item in items {
        if !seen.contains(&item) {
            seen.push(item);
        }
    }
    seen
}

/// Stores a type as the text that its `Display` writes and its `FromStr` reads.
macro_rules! serde_as_text {
    ($($name:ty),+) => {$(
        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(source: D) -> Result<Self, D::Error> {
                <String as serde::Deserialize>::deserialize(source)?
                    .parse()
                    .map_err(serde::de::Error::custom)
            }
        }
    )+};
}
pub(crate) use serde_as_text;
