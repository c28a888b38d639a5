//! Dates and times in ISO form, as microseconds since 1970 in UTC.
//!
//! PostgreSQL's years run from 4713 BC to 5874897, far beyond what the usual libraries hold.

use std::ops::RangeInclusive;

pub const DAY: i128 = 86_400_000_000;
pub const INFINITY: i128 = i128::MAX;

pub fn show_time(time: i128) -> String {
    let seconds = time / 1_000_000;
    let fraction = format!(".{:06}", time % 1_000_000);
    format!(
        "{:02}:{:02}:{:02}{}",
        seconds / 3600,
        seconds / 60 % 60,
        seconds % 60,
        fraction.trim_end_matches('0').trim_end_matches('.')
    )
}

/// `zone` follows the time of day; without one, only the date is shown.
pub fn show_moment(moment: i128, zone: Option<&str>) -> String {
    if moment.abs() == INFINITY {
        return if moment > 0 { "infinity" } else { "-infinity" }.into();
    }
    let (year, month, day) = civil(moment.div_euclid(DAY) as i64);
    let time = zone.map(|zone| format!(" {}{zone}", show_time(moment.rem_euclid(DAY)))).unwrap_or_default();
    let (year, era) = if year > 0 { (year, "") } else { (1 - year, " BC") };
    format!("{year:04}-{month:02}-{day:02}{time}{era}")
}

const SECOND: i64 = 1_000_000;

/// The days since 1970.
pub fn days(year: i64, month: i64, day: i64) -> i64 {
    // Years are counted from March, so that a leap day is a year's last.
    let (year, month) = if month <= 2 { (year - 1, month + 9) } else { (year, month - 3) };
    year * 365 + year.div_euclid(4) - year.div_euclid(100) + year.div_euclid(400) + (153 * month + 2) / 5 + day
        - 719_469
}

/// The year, the month and the day of the day with this number.
fn civil(number: i64) -> (i64, i64, i64) {
    let guess = 1970 + (number * 400).div_euclid(146_097);
    let year = (guess - 1..=guess + 1).rfind(|year| days(*year, 1, 1) <= number).unwrap_or(guess);
    let month = (1..=12).rfind(|month| days(year, *month, 1) <= number).unwrap_or(1);
    (year, month, number - days(year, month, 1) + 1)
}

/// Takes all leading digits, of which there must be so many.
fn take_number(rest: &mut &[u8], lengths: RangeInclusive<usize>) -> Option<i64> {
    let length = rest.iter().position(|byte| !byte.is_ascii_digit()).unwrap_or(rest.len());
    let digits = rest.split_off(..length).filter(|_| lengths.contains(&length))?;
    Some(digits.iter().fold(0, |number, digit| 10 * number + i64::from(digit - b'0')))
}

/// Takes `mark` and the number after it.
fn take_marked(rest: &mut &[u8], mark: u8, lengths: RangeInclusive<usize>) -> Option<i64> {
    rest.split_off_first().filter(|first| **first == mark)?;
    take_number(rest, lengths)
}

fn take_time(rest: &mut &[u8]) -> Option<i128> {
    let hours = take_number(rest, 1..=2)?;
    let minutes = take_marked(rest, b':', 2..=2)?;
    let mut seconds = 0;
    let mut fraction = 0;
    if rest.starts_with(b":") {
        seconds = take_marked(rest, b':', 2..=2)?;
        if let [b'.', places @ ..] = *rest {
            fraction = take_marked(rest, b'.', 1..=6)? * 10_i64.pow((6 + rest.len() - places.len()) as u32);
        }
    }
    let time = i128::from(((hours * 60 + minutes) * 60 + seconds) * SECOND + fraction);
    (minutes < 60 && seconds < 60 && time <= DAY).then_some(time)
}

fn whole_time(mut text: &[u8]) -> Option<i128> {
    take_time(&mut text).filter(|_| text.is_empty())
}

pub fn parse_time(text: &str) -> Option<i128> {
    whole_time(text.as_bytes())
}

fn offset(zone: &[u8]) -> Option<i128> {
    let (sign, mut amount) = match zone {
        b"" | b"Z" | b"+00" => return Some(0),
        [b'+', amount @ ..] => (1, amount),
        [b'-', amount @ ..] => (-1, amount),
        _ => return None,
    };
    let amount = match whole_time(amount) {
        Some(time) => time,
        None => i128::from(take_number(&mut amount, 1..=2).filter(|_| amount.is_empty())? * 3600 * SECOND),
    };
    (amount < DAY * 16 / 24).then_some(sign * amount)
}

/// The date, the time of day, and the offset from UTC.
pub fn parse_moment(text: &(impl AsRef<[u8]> + ?Sized)) -> Option<(i128, i128, i128)> {
    let (mut rest, is_before_christ) = match text.as_ref() {
        b"infinity" => return Some((INFINITY, 0, 0)),
        b"-infinity" => return Some((-INFINITY, 0, 0)),
        [moment @ .., b' ', b'B', b'C'] => (moment, true),
        moment => (moment, false),
    };
    let year = take_number(&mut rest, 4..=7).filter(|year| *year > 0)?;
    let year = if is_before_christ { 1 - year } else { year };
    let month = take_marked(&mut rest, b'-', 1..=2).filter(|month| (1..=12).contains(month))?;
    let day = take_marked(&mut rest, b'-', 1..=2)?;
    let date = days(year, month, day);
    if day < 1 || day > 28 && date >= days(year, month + 1, 1) {
        return None;
    }
    let time = match rest.split_off_first() {
        None => 0,
        Some(b' ' | b'T') => take_time(&mut rest)?,
        Some(_) => return None,
    };
    Some((i128::from(date) * DAY, time, offset(rest.trim_ascii_start())?))
}

pub fn is_date(moment: i128) -> bool {
    (i128::from(days(-4713, 11, 24)) * DAY..i128::from(days(5_874_898, 1, 1)) * DAY).contains(&moment)
}

/// In microseconds, with a month as the twelfth of 365.25 days.
pub fn parse_interval(text: &str) -> Option<i128> {
    const MONTH: i128 = DAY * 1461 / 48;
    let mut words = text.split(' ');
    let mut sum = 0;
    while let Some(word) = words.next() {
        sum += match word.split_once(':') {
            Some((hours, rest)) => {
                let amount =
                    hours.parse::<i64>().ok()?.unsigned_abs() as i128 * DAY / 24 + parse_time(&format!("00:{rest}"))?;
                if word.starts_with('-') { -amount } else { amount }
            }
            None => {
                let unit = words.next()?;
                i128::from(word.parse::<i64>().ok()?)
                    * [("year", 12 * MONTH), ("mon", MONTH), ("day", DAY)]
                        .into_iter()
                        .find(|(name, _)| unit.starts_with(name))?
                        .1
            }
        };
    }
    Some(sum)
}
