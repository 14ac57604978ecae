//! Kubernetes' quantities, such as `500m`, `1.5Gi` and `2e3`. `k8s-openapi` keeps them as text.

/// Thousandths, rounded up. None if it is no quantity, is negative, or is too large.
pub fn millis(text: &str) -> Option<u32> {
    scaled(text, 1000, 1)
}

/// Likewise MiB, of a number of bytes.
pub fn mebibytes(text: &str) -> Option<u32> {
    scaled(text, 1, 1 << 20)
}

fn scaled(text: &str, times: u128, per: u128) -> Option<u32> {
    let text = text.trim();
    let text = text.strip_prefix('+').unwrap_or(text);
    let (number, suffix) =
        text.split_at(text.find(|letter: char| !matches!(letter, '0'..='9' | '.')).unwrap_or(text.len()));
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
    let binary = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"].iter().position(|own| *own == suffix);
    let decimal = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"].iter().position(|own| *own == suffix);
    let exponent = match (binary, decimal) {
        (Some(_), _) => 0,
        (None, Some(place)) => 3 * place as i64 - 9,
        (None, None) => suffix.strip_prefix(['e', 'E'])?.parse::<i32>().ok()?.into(),
    };
    let exponent = exponent - fraction.len() as i64;
    let power = |exponent: i64| 10u128.checked_pow(u32::try_from(exponent.max(0)).ok()?);
    let unit = binary.map_or(1, |place| 1u128 << (10 * (place + 1)));
    let amount = digits.checked_mul(times * unit)?.checked_mul(power(exponent)?)?;
    let per = power(-exponent).and_then(|power| power.checked_mul(per)).unwrap_or(u128::MAX);
    amount.div_ceil(per).try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_gives_its_amount_rounded_up() {
        for (text, expected) in [
            ("1", 1000),
            ("0.5", 500),
            (".25", 250),
            ("2.", 2000),
            ("+250m", 250),
            ("1500u", 2),
            ("1n", 1),
            ("1e-1", 100),
            ("1E0", 1000),
            ("1e-99", 1),
            ("1k", 1_000_000),
        ] {
            assert_eq!(millis(text), Some(expected), "{text}");
        }
        for (text, expected) in [
            ("128Mi", 128),
            ("1.5Gi", 1536),
            ("129M", 124),
            ("129e6", 124),
            ("134217728", 128),
            ("2048Ki", 2),
            ("1G", 954),
        ] {
            assert_eq!(mebibytes(text), Some(expected), "{text}");
        }
    }

    #[test]
    fn what_is_no_amount_is_refused() {
        for text in
            ["", ".", "-1", "1 Gi", "1GB", "1K", "1gi", "Mi", "1.2.3", "1e", "1e1.5", "9Ei", "1e999999999"]
        {
            assert_eq!(mebibytes(text), None, "{text}");
        }
    }
}
