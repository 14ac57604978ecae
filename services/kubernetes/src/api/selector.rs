//! Selectors of labels and of fields.

use std::collections::{BTreeMap, BTreeSet};

use kube::core::{Expression, SelectorExt};
use sandfleet_events::excerpt;

use super::metadata::{is_label_key, is_label_value};

#[derive(Clone, Copy, PartialEq)]
enum Field {
    Name,
    Namespace,
}

struct FieldTest {
    field: Field,
    value: String,
    is_negated: bool,
}

/// An object must pass all of it.
#[derive(Default)]
pub struct Selector {
    labels: Vec<Expression>,
    fields: Vec<FieldTest>,
}

impl Selector {
    pub fn add_labels(&mut self, text: &str) -> Result<(), String> {
        if text.trim().is_empty() {
            return Ok(());
        }
        let mut is_in_set = false;
        let ends_term = |character: char| {
            is_in_set = character == '(' || (is_in_set && character != ')');
            character == ',' && !is_in_set
        };
        for term in text.split(ends_term) {
            self.labels.push(expression(term.trim()).ok_or_else(|| {
                format!(
                    "{} is none of KEY, !KEY, KEY=VALUE, KEY!=VALUE, KEY in (A,B), KEY notin (A,B)",
                    excerpt(term)
                )
            })?);
        }
        Ok(())
    }

    pub fn add_fields(&mut self, text: &str) -> Result<(), String> {
        for term in text.split(',').filter(|term| !term.trim().is_empty()) {
            let (name, is_negated, value) = comparison(term).ok_or("write FIELD=VALUE or FIELD!=VALUE")?;
            let field = match name {
                "metadata.name" => Field::Name,
                "metadata.namespace" => Field::Namespace,
                _ => {
                    return Err(
                        "field label not supported: use metadata.name or metadata.namespace".to_owned()
                    );
                }
            };
            self.fields.push(FieldTest { field, value: value.to_owned(), is_negated });
        }
        Ok(())
    }

    /// The one name that can pass.
    pub fn name(&self) -> Option<&str> {
        let test = self.fields.iter().find(|test| test.field == Field::Name && !test.is_negated)?;
        Some(&test.value)
    }

    pub fn passes_name(&self, namespace: &str, name: &str) -> bool {
        self.fields.iter().all(|test| {
            let found = if test.field == Field::Name { name } else { namespace };
            (test.value == found) != test.is_negated
        })
    }

    pub fn passes_labels(&self, labels: &BTreeMap<String, String>) -> bool {
        self.labels.iter().all(|expression| expression.matches(labels))
    }
}

/// The left side, whether the operator is `!=`, and the right side.
fn comparison(term: &str) -> Option<(&str, bool, &str)> {
    let (left, right) = term.split_once('=')?;
    Some(match left.strip_suffix('!') {
        Some(left) => (left.trim(), true, right.trim()),
        None => (left.trim(), false, right.strip_prefix('=').unwrap_or(right).trim()),
    })
}

fn expression(term: &str) -> Option<Expression> {
    let key = |text: &str| is_label_key(text.trim()).then(|| text.trim().to_owned());
    let value = |text: &str| is_label_value(text.trim()).then(|| text.trim().to_owned());
    if let Some((head, set)) = term.split_once('(') {
        let (name, operator) = head.trim().split_once(char::is_whitespace)?;
        let values: BTreeSet<_> = set.strip_suffix(')')?.split(',').map(value).collect::<Option<_>>()?;
        return match operator.trim() {
            "in" => Some(Expression::In(key(name)?, values)),
            "notin" => Some(Expression::NotIn(key(name)?, values)),
            _ => None,
        };
    }
    Some(match (comparison(term), term.strip_prefix('!')) {
        (Some((left, false, right)), _) => Expression::Equal(key(left)?, value(right)?),
        (Some((left, true, right)), _) => Expression::NotEqual(key(left)?, value(right)?),
        (None, Some(name)) => Expression::DoesNotExist(key(name)?),
        (None, None) => Expression::Exists(key(term)?),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn passes(text: &str) -> Option<bool> {
        let mut selector = Selector::default();
        selector.add_labels(text).ok()?;
        Some(
            selector.passes_labels(
                &[("a.io/k", "1"), ("b", "")].map(|(k, v)| (k.to_owned(), v.to_owned())).into(),
            ),
        )
    }

    #[test]
    fn every_operator_is_read_and_a_malformed_term_selects_nothing_by_mistake() {
        for text in ["", "a.io/k", "!c", "a.io/k == 1,b=", "c!=1", "a.io/k in (2, 1) , b", "c notin(1)"] {
            assert_eq!(passes(text), Some(true), "{text}");
        }
        for text in ["c", "!b", "a.io/k!=1", "a.io/k notin (1,2)", "b,c in (1)"] {
            assert_eq!(passes(text), Some(false), "{text}");
        }
        for text in [",", "b,", "a b", "a=b=c", "a in (1", "a in 1", "a>1", "!a=1", "=1", "a is (1)"] {
            assert_eq!(passes(text), None, "{text}");
        }
    }
}
