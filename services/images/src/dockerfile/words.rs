//! The parts of an instruction's text that the parser leaves as they were written.

/// Takes out line continuations, with the comments and empty lines among them.
pub(super) fn joined(text: &str, escape: char) -> String {
    let mut joined = String::with_capacity(text.len());
    for (number, line) in text.split('\n').enumerate() {
        let content = line.trim_start();
        if number == 0 || !(content.is_empty() || content.starts_with('#')) {
            joined += line.trim_end_matches([' ', '\t']).strip_suffix(escape).unwrap_or(line);
        }
    }
    joined.trim().to_owned()
}

/// Splits at the spaces that are neither quoted nor escaped. The words keep their quotes.
pub(super) fn split(text: &str) -> Vec<&str> {
    let mut quote = None;
    let mut is_escaped = false;
    let is_gap = |c: char| {
        match c {
            _ if is_escaped => {
                is_escaped = false;
                return false;
            }
            '\\' => is_escaped = quote != Some('\''),
            '"' | '\'' if quote.is_none() => quote = Some(c),
            _ if quote == Some(c) => quote = None,
            _ => {}
        }
        c.is_whitespace() && quote.is_none()
    };
    text.split(is_gap).filter(|word| !word.is_empty()).collect()
}

/// The same text with a backslash as its escape.
pub(super) fn with_backslashes(text: &str, escape: char) -> String {
    if escape == '\\' {
        return text.to_owned();
    }
    let mut converted = String::with_capacity(text.len());
    let mut quote = None;
    let mut chars = text.chars();
    while let Some(c) = chars.next() {
        match c {
            _ if quote == Some(c) => quote = None,
            _ if quote == Some('\'') => {}
            '"' | '\'' if quote.is_none() => quote = Some(c),
            '\\' => converted.push('\\'),
            _ if c == escape => {
                converted.extend(chars.next().into_iter().flat_map(|next| ['\\', next]));
                continue;
            }
            _ => {}
        }
        converted.push(c);
    }
    converted
}

/// A word such as `<<EOF`, `<<-"EOF"` or `3<<EOF`.
pub(super) struct Marker {
    pub end: String,
    pub strips_tabs: bool,
}

fn marker(word: &str) -> Option<Marker> {
    let rest = word.trim_start_matches(|c: char| c.is_ascii_digit()).strip_prefix("<<")?;
    let end = rest.strip_prefix('-').unwrap_or(rest).replace(['"', '\'', '\\'], "");
    (!end.is_empty() && !end.contains('<')).then(|| Marker { end, strips_tabs: rest.starts_with('-') })
}

/// With a space, as in `<< EOF`, it may be a shift, so it counts only if a line of `below` ends it.
pub(super) fn markers(words: &[&str], below: &str) -> Vec<Marker> {
    let spaced = |place: usize| {
        let next = words.get(place + 1).filter(|_| matches!(words[place], "<<" | "<<-"))?;
        let marker = marker(&format!("{}{next}", words[place]))?;
        below.lines().any(|line| line.trim_start_matches('\t') == marker.end).then_some(marker)
    };
    (0..words.len()).filter_map(|place| marker(words[place]).or_else(|| spaced(place))).collect()
}
