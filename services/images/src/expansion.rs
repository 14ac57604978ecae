//! Quotes, backslashes and variables in a Dockerfile's words, by the rules of Docker's reference.

use std::iter::Peekable;
use std::str::Chars;

use sandfleet_events::{ApiError, excerpt};

/// Steps such as `ENV A=$A$A` would otherwise double it without end.
const MAX_BYTES: usize = 128 << 10;
const MAX_DEPTH: usize = 16;
/// Of a value that is trimmed or searched. A server does that, for as many patterns as a plan holds.
const MAX_MATCHED_BYTES: usize = 1024;

pub type Lookup<'a> = &'a dyn Fn(&str) -> Option<String>;

/// Takes `$V`, `${V}`, `${V:-x}`, `${V:+x}` and `${V:?x}`, each also without its colon, and `${V#p}`, `${V##p}`,
/// `${V%p}`, `${V%%p}`, `${V/a/b}` and `${V//a/b}`.
pub fn expand(word: &str, lookup: Lookup<'_>) -> Result<String, ApiError> {
    let mut reader = Reader { chars: word.chars().peekable(), lookup, depth: 0 };
    let expanded = reader.until(&[], false);
    expanded.map_err(|why| ApiError::invalid(format!("cannot expand {}: {why}", excerpt(word))))
}

/// The word that [`expand`] turns into `text`.
pub fn quote(text: &str) -> String {
    let mut word = String::with_capacity(text.len());
    for c in text.chars() {
        word.extend(matches!(c, '\\' | '\'' | '"' | '$').then_some('\\'));
        word.push(c);
    }
    word
}

/// The word for `text` in which variables are expanded and `\$` is a dollar, and all else stands for itself.
pub fn quote_but_variables(text: &str) -> String {
    let mut word = String::with_capacity(text.len());
    let mut chars = text.chars().peekable();
    while let Some(c) = chars.next() {
        match c {
            '\\' if chars.next_if_eq(&'$').is_some() => word.push_str("\\$"),
            '\\' | '\'' | '"' => word.extend(['\\', c]),
            _ => word.push(c),
        }
    }
    word
}

struct Reader<'a> {
    chars: Peekable<Chars<'a>>,
    lookup: Lookup<'a>,
    depth: usize,
}

impl Reader<'_> {
    /// Reads up to one of `stops`, and leaves that unread. With no stops, reads to the end.
    fn until(&mut self, stops: &[char], is_in_quotes: bool) -> Result<String, String> {
        let mut text = String::new();
        while let Some(c) = self.chars.next_if(|c| !stops.contains(c)) {
            match c {
                '$' => text += &self.variable()?,
                '\\' if is_in_quotes => {
                    text.push(self.chars.next_if(|next| matches!(next, '"' | '$' | '\\')).unwrap_or('\\'));
                }
                '\\' => text.extend(self.chars.next()),
                '"' => {
                    text += &self.until(&['"'], true)?;
                    self.chars.next();
                }
                '\'' if !is_in_quotes => {
                    text.extend(std::iter::from_fn(|| self.chars.next_if(|&next| next != '\'')));
                    self.chars.next().ok_or("a closing ' is missing")?;
                }
                _ => text.push(c),
            }
            if text.len() > MAX_BYTES {
                return Err("it comes to over 128 KiB: shorten it".to_owned());
            }
        }
        match stops.last().filter(|_| self.chars.peek().is_none()) {
            Some(stop) => Err(format!("a closing {stop} is missing")),
            None => Ok(text),
        }
    }

    fn name(&mut self) -> String {
        if self.chars.peek().is_some_and(char::is_ascii_digit) {
            return std::iter::from_fn(|| self.chars.next_if(char::is_ascii_digit)).collect();
        }
        std::iter::from_fn(|| self.chars.next_if(|&c| c.is_alphanumeric() || c == '_')).collect()
    }

    /// What follows a `$`.
    fn variable(&mut self) -> Result<String, String> {
        if self.chars.next_if_eq(&'{').is_none() {
            let name = self.name();
            return Ok(if name.is_empty() {
                "$".to_owned()
            } else {
                (self.lookup)(&name).unwrap_or_default()
            });
        }
        self.depth += 1;
        if self.depth > MAX_DEPTH {
            return Err(format!("it has variables over {MAX_DEPTH} deep: nest fewer"));
        }
        let name = self.name();
        if name.is_empty() {
            return Err("a name must follow ${".to_owned());
        }
        let value = self.modified(&name)?;
        self.chars.next_if_eq(&'}').ok_or("a closing } is missing")?;
        self.depth -= 1;
        Ok(value)
    }

    fn modified(&mut self, name: &str) -> Result<String, String> {
        let has_colon = self.chars.next_if_eq(&':').is_some();
        let value = (self.lookup)(name).filter(|value| !has_colon || !value.is_empty());
        let operator = self.chars.next_if(|&c| c != '}');
        let is_doubled = matches!(operator, Some('#' | '%' | '/'))
            && self.chars.next_if(|&next| Some(next) == operator).is_some();
        let word = self.until(if operator == Some('/') { &['/', '}'] } else { &['}'] }, false)?;
        match (operator, has_colon) {
            (None, false) => Ok(value.unwrap_or_default()),
            (Some('-'), _) => Ok(value.unwrap_or(word)),
            (Some('+'), _) => Ok(value.map(|_| word).unwrap_or_default()),
            (Some('?'), _) => value.ok_or_else(|| format!("{name} is not set: {}", excerpt(&word))),
            (Some('#' | '%' | '/'), _)
                if value.as_ref().is_some_and(|value| value.len() > MAX_MATCHED_BYTES) =>
            {
                Err(format!(
                    "{name} has over {MAX_MATCHED_BYTES} bytes, which is too long for a pattern: use RUN"
                ))
            }
            (Some('#'), false) => {
                let value = value.unwrap_or_default().chars().collect();
                Ok(without_start(value, word.chars(), is_doubled).into_iter().collect())
            }
            (Some('%'), false) => {
                let reversed = value.unwrap_or_default().chars().rev().collect();
                Ok(without_start(reversed, word.chars().rev(), is_doubled).into_iter().rev().collect())
            }
            (Some('/'), false) if !word.is_empty() && !word.contains(['*', '?']) => {
                self.chars.next_if_eq(&'/');
                let (value, new) = (value.unwrap_or_default(), self.until(&['}'], false)?);
                let count = if is_doubled { value.matches(&word).count() } else { 1 };
                if count.saturating_mul(new.len()) > MAX_BYTES {
                    return Err("it comes to over 128 KiB: shorten it".to_owned());
                }
                Ok(value.replacen(&word, &new, count))
            }
            _ => Err(format!("what follows ${{{name} is not supported: use :-, :+, :?, #, % or /TEXT/")),
        }
    }
}

/// `value` without the start that `pattern` matches, in which `*` and `?` are wildcards.
fn without_start(value: Vec<char>, pattern: impl Iterator<Item = char>, is_longest: bool) -> Vec<char> {
    // For each length, whether the pattern so far matches that much of the value.
    let mut matches = vec![false; value.len() + 1];
    matches[0] = true;
    for wanted in pattern {
        if wanted == '*' {
            (1..matches.len()).for_each(|length| matches[length] |= matches[length - 1]);
            continue;
        }
        for (place, &found) in value.iter().enumerate().rev() {
            matches[place + 1] = matches[place] && (wanted == '?' || wanted == found);
        }
        matches[0] = false;
    }
    let mut lengths = (0..matches.len()).filter(|&length| matches[length]);
    let length = if is_longest { lengths.next_back() } else { lengths.next() };
    value[length.unwrap_or(0)..].to_vec()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn expanded(word: &str) -> Result<String, String> {
        let known = [("A", "x y"), ("EMPTY", ""), ("V", "v1.2.3"), ("P", "/a/b/c")];
        let lookup =
            |name: &str| known.iter().find(|(known, _)| *known == name).map(|pair| pair.1.to_owned());
        expand(word, &lookup).map_err(|error| error.message)
    }

    #[test]
    fn a_word_is_expanded_as_in_a_dockerfile() {
        for (word, text) in [
            ("$A/${A}_$NONE$", "x y/x y_$"),
            (r#"'$A' "$A's" \$A "\$A\n" a\ b"#, r"$A x y's $A $A\n a b"),
            ("${EMPTY:-d} ${EMPTY-d} ${NONE-${A}} ${A:+p} ${EMPTY:+p} ${EMPTY+p}", "d  x y p  p"),
            ("${V#v} ${V%.*} ${V%%.*} ${V#*.} ${V##*.} ${P##*/} ${P%/*}", "1.2.3 v1.2 v1 2.3 3 c /a/b"),
            ("${V/./-} ${V//./} ${V%x*}", "v1-2.3 v123 v1.2.3"),
        ] {
            assert_eq!(expanded(word).as_deref(), Ok(text), "{word}");
        }
    }

    #[test]
    fn a_word_that_is_cut_short_or_too_large_is_refused() {
        let (deep, long) = ("${A:-".repeat(100_000), "$P".repeat(30_000));
        for word in ["'a", "\"a", "${A", "${}", "${A:}", "${A^}", "${NONE:?set it}", "${V/*/x}", &deep, &long]
        {
            assert!(expanded(word).is_err(), "{word:.20}");
        }
    }

    #[test]
    fn quoted_text_comes_back() {
        let text = r#"it's "$A" \ \n"#;
        assert_eq!(expanded(&quote(text)).unwrap(), text);
        assert_eq!(expanded(&quote_but_variables(r#"it's "$A" \$A \n"#)).unwrap(), r#"it's "x y" $A \n"#);
    }
}
