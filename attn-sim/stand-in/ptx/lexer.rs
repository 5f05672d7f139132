//! Splits PTX into words, quoted strings and single marks.

#[derive(Clone, Copy, Debug)]
pub(super) struct Token<'a> {
    pub(super) text: &'a str,
    pub(super) line: u32,
}

pub(super) fn tokens(source: &str) -> Vec<Token<'_>> {
    let mut tokens = Vec::new();
    let (mut rest, mut line) = (source, 1);
    while let Some(first) = rest.chars().next() {
        let through = |from: usize, end: &str| {
            rest[from..].find(end).map_or(rest.len(), |at| from + at + end.len())
        };
        let (length, is_token) = match first {
            '/' if rest.starts_with("//") => (through(2, "\n"), false),
            '/' if rest.starts_with("/*") => (through(2, "*/"), false),
            '"' => (through(1, "\""), true),
            _ if is_word_part(first) => (word_length(rest), true),
            _ => (first.len_utf8(), !first.is_whitespace()),
        };
        let (text, after) = rest.split_at(length);
        if is_token {
            tokens.push(Token { text, line });
        }
        line += text.bytes().filter(|&byte| byte == b'\n').count() as u32;
        rest = after;
    }
    tokens
}

fn is_word_part(c: char) -> bool {
    c.is_ascii_alphanumeric() || matches!(c, '_' | '$' | '%' | '.')
}

/// An opcode keeps its modifiers, while directives that are run together, as in `.reg.b32`, part.
fn word_length(text: &str) -> usize {
    let bytes = text.as_bytes();
    let is_decimal =
        bytes[0].is_ascii_digit() && !bytes.get(1).is_some_and(|b| b"xXfFdD".contains(b));
    let mut end = 1;
    loop {
        end += match bytes[end..] {
            [b'.', ..] if bytes[0] == b'.' => return end,
            [b'%', ..] => return end,
            [b':', b':', ..] => 2,
            [b'e' | b'E', b'+' | b'-', ..] if is_decimal => 2,
            [byte, ..] if is_word_part(byte.into()) => 1,
            _ => return end,
        };
    }
}
