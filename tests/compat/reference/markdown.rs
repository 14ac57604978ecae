//! Doc comments and help texts as Markdown.

/// One line that is safe in a table's cell.
pub fn prose(text: &str) -> String {
    let line = text.split_whitespace().collect::<Vec<_>>().join(" ");
    let parts = line.split('`').enumerate().map(|(position, part)| {
        let is_code = position % 2 == 1;
        if is_code { part.to_owned() } else { part.replace('<', "&lt;").replace('*', r"\*") }
    });
    parts.collect::<Vec<_>>().join("`").replace('|', r"\|")
}

/// The parts that are not empty, each ending with a full stop.
pub fn sentences<T: AsRef<str>>(parts: impl IntoIterator<Item = T>) -> String {
    let parts = parts.into_iter().map(|part| prose(part.as_ref())).filter(|part| !part.is_empty());
    parts.map(|part| format!("{}.", part.trim_end_matches('.'))).collect::<Vec<_>>().join(" ")
}

pub fn paragraph(text: &str) -> String {
    if text.is_empty() { String::new() } else { format!("{text}\n\n") }
}

pub fn code_list<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    names.into_iter().map(|name| format!("`{name}`")).collect::<Vec<_>>().join(", ")
}

/// A column with nothing in it is left out, and so is a table with no rows.
pub fn table<const N: usize>(headings: [&str; N], rows: &[[String; N]]) -> String {
    if rows.is_empty() {
        return String::new();
    }
    let columns: Vec<_> = (0..N).filter(|&column| rows.iter().any(|row| !row[column].is_empty())).collect();
    let line = |cells: [&str; N]| {
        format!("| {} |\n", columns.iter().map(|&column| cells[column]).collect::<Vec<_>>().join(" | "))
    };
    let body: String = rows.iter().map(|row| line(row.each_ref().map(String::as_str))).collect();
    format!("{}{}{body}\n", line(headings), line(["---"; N]))
}

#[test]
fn text_cannot_break_a_table_or_become_markup() {
    assert_eq!(prose("a|b, or * for <all>:\n`<id>-*`"), r"a\|b, or \* for &lt;all>: `<id>-*`");
}
