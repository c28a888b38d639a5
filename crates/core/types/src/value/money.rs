//! PostgreSQL's `money` is a count of a currency's smallest unit, and `lc_monetary` says where the point is.
//!
//! Every session pins that setting to `C`, so the log and a load show 1234 yen as `$12.34`. That is exact between
//! PostgreSQL databases. Any other destination needs the amount, which takes the source's number of fraction digits.

use std::borrow::Cow;

/// The fraction digits of the locale `C`, and of most currencies.
pub const USUAL_DIGITS: u8 = 2;

fn with_point(units: u128, digits: u8) -> (String, String) {
    let text = format!("{units:0width$}", width = usize::from(digits) + 1);
    let (whole, fraction) = text.split_at(text.len() - usize::from(digits));
    (whole.into(), if fraction.is_empty() { String::new() } else { format!(".{fraction}") })
}

/// Replaces each pinned value in `text`, which may be an array's, with its amount in plain digits.
pub fn amounts(text: &str, digits: u8) -> Cow<'_, str> {
    let mut done = String::new();
    let mut rest = text;
    while let Some((before, value)) = rest.split_once('$')
        && let Some((value, after)) = value.find('.').and_then(|point| value.split_at_checked(point + 3))
        && let Ok(units) = value.replace([',', '.'], "").parse()
    {
        let (whole, fraction) = with_point(units, digits);
        done.extend([before, &whole, &fraction]);
        rest = after;
    }
    if done.is_empty() { text.into() } else { (done + rest).into() }
}

/// The pinned text of one amount, or of a value that is pinned already. `None` if it is no amount that `money` holds
/// without rounding.
pub fn pinned(text: &str, digits: u8) -> Option<String> {
    let (sign, text) = text.trim().strip_prefix('-').map_or(("", text.trim()), |text| ("-", text));
    let (digits, text) = text.strip_prefix('$').map_or((digits, text), |text| (USUAL_DIGITS, text));
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let fraction = fraction.trim_end_matches('0');
    let digits = usize::from(digits);
    let is_grouped = whole.split(',').skip(1).all(|group| group.len() == 3);
    if !is_grouped || fraction.len() > digits || !text.starts_with(|c: char| c.is_ascii_digit()) {
        return None;
    }
    let units: i64 = format!("{sign}{}{fraction:0<digits$}", whole.replace(',', "")).parse().ok()?;
    let (whole, fraction) = with_point(units.unsigned_abs().into(), USUAL_DIGITS);
    let groups: Vec<_> = whole.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
    Some(format!("{}${}{fraction}", if units < 0 { "-" } else { "" }, groups.join(",")))
}

/// The reverse of [`amounts`]. What is no amount stays as it is.
pub fn pinned_all(text: &str, digits: u8) -> String {
    let Some((bounds, elements)) = text.find('{').map(|at| text.split_at(at)) else {
        return pinned(text, digits).unwrap_or_else(|| text.into());
    };
    let element = |part: &str| {
        let amount = part.trim_matches(['{', '}', ',', '"']);
        match pinned(amount, digits) {
            Some(pinned_text) if pinned_text.contains(',') && !part.contains('"') => {
                part.replace(amount, &format!("\"{pinned_text}\""))
            }
            Some(pinned_text) => part.replace(amount, &pinned_text),
            None => part.into(),
        }
    };
    [bounds.into()].into_iter().chain(elements.split_inclusive(',').map(element)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_point_moves_with_the_currency_and_back() {
        for (text, digits, amount) in [
            ("$12.34", 0, "1234"),
            ("-$1,234.05", 2, "-1234.05"),
            ("$0.05", 3, "0.005"),
            ("$0.00", 0, "0"),
            ("-$92,233,720,368,547,758.08", 0, "-9223372036854775808"),
            (r#"[0:2]={$0.01,NULL,"-$1,000.00"}"#, 0, r#"[0:2]={1,NULL,"-100000"}"#),
        ] {
            assert_eq!(amounts(text, digits), amount);
            assert_eq!(pinned_all(amount, digits), text);
        }
    }

    #[test]
    fn what_money_cannot_hold_is_refused() {
        assert_eq!(pinned(" 1,234.0", 0).unwrap(), "$12.34");
        assert_eq!(pinned("$12.34", 0).unwrap(), "$12.34");
        for text in ["12.5", "12,5", "", "-", "1e3", "--1", "¥12", "9223372036854775808", "1.+"] {
            assert_eq!(pinned(text, 0), None, "{text}");
        }
    }
}
