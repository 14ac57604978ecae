//! `$(NAME)` in a container's `env`, `command` and `args`.

use std::collections::BTreeMap;

const MAX_VALUE_BYTES: usize = 64 << 10;

enum Piece<'a> {
    Text(&'a str),
    Variable(&'a str),
}

/// As a kubelet reads it: `$$` is `$`, and a name that `env` lacks stays as it is written.
fn pieces<'a>(mut text: &'a str, env: &BTreeMap<String, String>) -> Vec<Piece<'a>> {
    let (mut pieces, mut may_close) = (Vec::new(), true);
    while let Some(start) = text.find('$') {
        pieces.push(Piece::Text(&text[..start]));
        let rest = &text[start..];
        let end = (may_close && rest.starts_with("$(")).then(|| rest.find(')'));
        may_close &= end != Some(None);
        let (piece, length) = match end.flatten() {
            Some(end) if env.contains_key(&rest[2..end]) => (Piece::Variable(&rest[2..end]), end + 1),
            Some(end) => (Piece::Text(&rest[..=end]), end + 1),
            None => (Piece::Text("$"), if rest.starts_with("$$") { 2 } else { 1 }),
        };
        pieces.push(piece);
        text = &rest[length..];
    }
    pieces.push(Piece::Text(text));
    pieces
}

/// None if it grows past what a sandbox's whole `env` may hold.
pub fn expand(text: &str, env: &BTreeMap<String, String>) -> Option<String> {
    let mut value = String::new();
    for piece in pieces(text, env) {
        value += match piece {
            Piece::Text(text) => text,
            Piece::Variable(name) => env[name].as_str(),
        };
        if value.len() > MAX_VALUE_BYTES {
            return None;
        }
    }
    Some(value)
}

/// A command is logged in the clear, so no value may be put into it. One that names a variable is left for the
/// sandbox's shell to fill in. None if no shell could name that variable.
pub fn command(words: &[&str], env: &BTreeMap<String, String>) -> Option<Vec<String>> {
    let split: Vec<_> = words.iter().map(|word| pieces(word, env)).collect();
    if !split.iter().flatten().any(|piece| matches!(piece, Piece::Variable(_))) {
        return words.iter().map(|word| expand(word, env)).collect();
    }
    let quoted = |piece: &Piece<'_>| match piece {
        Piece::Text(text) => Some(format!("'{}'", text.replace('\'', r"'\''"))),
        Piece::Variable(name) => {
            let is_plain = name.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_');
            (is_plain && !name.starts_with(|first: char| first.is_ascii_digit()))
                .then(|| format!("\"${name}\""))
        }
    };
    let words = split.iter().map(|word| word.iter().map(quoted).collect::<Option<String>>());
    let script = format!("exec {}", words.collect::<Option<Vec<_>>>()?.join(" "));
    Some(vec!["/bin/sh".to_owned(), "-c".to_owned(), script])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn env() -> BTreeMap<String, String> {
        [("A", "secret"), ("a.b", "x")].map(|(name, value)| (name.to_owned(), value.to_owned())).into()
    }

    #[test]
    fn only_a_known_name_that_is_not_escaped_is_filled_in() {
        assert_eq!(expand("$(A) $$(A) $(B) $A $( $", &env()).unwrap(), "secret $(A) $(B) $A $( $");
    }

    #[test]
    fn a_command_never_gets_a_value() {
        assert_eq!(command(&["echo", "$(date)"], &env()).unwrap(), ["echo", "$(date)"]);
        assert_eq!(command(&["echo", "it's $(A)"], &env()).unwrap()[2], r#"exec 'echo' 'it'\''s '"$A"''"#);
        assert_eq!(command(&["$(a.b)"], &env()), None);
    }
}
