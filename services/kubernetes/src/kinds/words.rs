//! Splits a command line as Python's `shlex.split` does, which is what the Python client's runtime runs it by.

/// None if a quote is left open, or a backslash ends it.
pub fn split(line: &str) -> Option<Vec<String>> {
    let (mut words, mut word, mut quote) = (Vec::new(), None::<String>, None);
    let mut letters = line.chars();
    while let Some(letter) = letters.next() {
        if quote.is_none() && " \t\r\n".contains(letter) {
            words.extend(word.take());
            continue;
        }
        let word = word.get_or_insert_default();
        match (quote, letter) {
            (None, '\'' | '"') => quote = Some(letter),
            (Some(open), _) if open == letter => quote = None,
            (None, '\\') => word.push(letters.next()?),
            (Some('"'), '\\') => match letters.next()? {
                escaped @ ('"' | '\\') => word.push(escaped),
                other => word.extend(['\\', other]),
            },
            _ => word.push(letter),
        }
    }
    words.extend(word);
    quote.is_none().then_some(words)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quotes_group_and_nothing_else_is_special() {
        let words = split(r#" a\ b 'c\"' "d\"\n"e '' #f $g; "#).unwrap();
        assert_eq!(words, ["a b", r#"c\""#, r#"d"\ne"#, "", "#f", "$g;"]);
        assert_eq!([split("a 'b"), split("a\\")], [None, None]);
    }
}
