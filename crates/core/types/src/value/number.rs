//! Arithmetic as PostgreSQL does it: exact numerics with its scales, and floats that fail rather than overflow.

use std::{cmp::Ordering, fmt};

use num_bigint::{BigInt, Sign};

const DIVISION_BY_ZERO: Failure = "division by zero";
pub const OUT_OF_RANGE: Failure = "a number is out of its type's range";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Arithmetic {
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
}

#[derive(Clone, Debug)]
pub enum Numeric {
    /// The digits, and how many of them follow the point.
    Finite(BigInt, u32),
    /// NaN or an infinity.
    Special(f64),
}

fn ten_to(power: u32) -> BigInt {
    BigInt::from(10).pow(power)
}

/// Half away from zero.
fn divide_rounding(dividend: &BigInt, divisor: &BigInt) -> BigInt {
    let magnitude = (dividend.magnitude() * 2u8 + divisor.magnitude()) / (divisor.magnitude() * 2u8);
    BigInt::from_biguint(dividend.sign() * divisor.sign(), magnitude)
}

/// The number's first digit in base 10,000, and that digit's weight. PostgreSQL chooses a quotient's scale by these.
fn leading_group(digits: &BigInt, scale: u32) -> (i64, u32) {
    if digits.sign() == Sign::NoSign {
        return (0, 0);
    }
    let text = digits.magnitude().to_string();
    let exponent = text.len() as i64 - 1 - i64::from(scale);
    let group = text.chars().chain(std::iter::repeat('0')).take(exponent.rem_euclid(4) as usize + 1);
    (exponent.div_euclid(4), group.fold(0, |group, digit| group * 10 + digit.to_digit(10).unwrap_or(0)))
}

impl Numeric {
    const MOST_SCALE: u32 = 16_383;
    /// About 131,072 digits before the point and 16,383 after it.
    const MOST_BITS: u64 = 490_000;

    pub fn parse(text: &str) -> Option<Self> {
        if text.ends_with(|c: char| c.is_ascii_alphabetic()) {
            return text.parse::<f64>().ok().filter(|value| !value.is_finite()).map(Self::Special);
        }
        let (mantissa, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
        let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
        let exponent = exponent.parse::<i64>().ok().filter(|exponent| exponent.abs() <= 1000)?;
        if fraction.starts_with(['+', '-']) {
            return None;
        }
        let digits = [whole, fraction].concat();
        let digits = match digits.parse::<i64>() {
            Ok(small) => BigInt::from(small),
            Err(_) => digits.parse().ok().filter(|_| !digits.contains('_'))?,
        };
        let scale = fraction.len() as i64 - exponent;
        Some(if scale >= 0 {
            Self::Finite(digits, scale as u32)
        } else {
            Self::Finite(digits * ten_to(-scale as u32), 0)
        })
    }

    pub fn of(integer: i64) -> Self {
        Self::Finite(integer.into(), 0)
    }

    /// NaN, an infinity or the sign: all that matters in an operation with NaN or an infinity.
    fn roughly(&self) -> f64 {
        match self {
            Self::Special(value) => *value,
            Self::Finite(digits, _) => f64::from(digits.sign().cmp(&Sign::NoSign) as i8),
        }
    }

    /// `None` for NaN and the infinities too.
    pub fn parse_finite(text: &str) -> Option<Self> {
        Self::parse(text).filter(|number| matches!(number, Self::Finite(..)))
    }

    /// The same number without zeros at the end of its fraction.
    pub fn trimmed(self) -> Self {
        let Self::Finite(digits, scale @ 1..) = &self else { return self };
        let zeros = match digits.sign() {
            Sign::NoSign => *scale,
            _ => (digits.magnitude().to_string().bytes().rev().take_while(|digit| *digit == b'0').count() as u32)
                .min(*scale),
        };
        if zeros == 0 { self } else { Self::Finite(digits / ten_to(zeros), scale - zeros) }
    }

    /// How many digits follow the point.
    pub fn scale(&self) -> i64 {
        if let Self::Finite(_, scale) = self { (*scale).into() } else { 0 }
    }

    /// How many digits stand before the point, other than a lone zero.
    pub fn whole_digits(&self) -> i64 {
        match self {
            Self::Finite(digits, _) if digits.sign() != Sign::NoSign => {
                (digits.magnitude().to_string().len() as i64 - self.scale()).max(0)
            }
            _ => 0,
        }
    }

    /// The number's digits at this scale, cut towards zero.
    pub fn unscaled(&self, scale: i32) -> Option<BigInt> {
        let Self::Finite(digits, _) = self else { return None };
        let shift = i64::from(scale) - self.scale();
        let factor = ten_to(shift.unsigned_abs() as u32);
        Some(if shift >= 0 { digits * factor } else { digits / factor })
    }

    pub fn negated(self) -> Self {
        match self {
            Self::Finite(digits, scale) => Self::Finite(-digits, scale),
            Self::Special(value) => Self::Special(-value),
        }
    }

    pub fn compare(&self, other: &Self) -> Ordering {
        match (self, other) {
            (Self::Finite(a, a_scale), Self::Finite(b, b_scale)) => match a_scale.cmp(b_scale) {
                Ordering::Equal => a.cmp(b),
                Ordering::Less => (a * ten_to(b_scale - a_scale)).cmp(b),
                Ordering::Greater => a.cmp(&(b * ten_to(a_scale - b_scale))),
            },
            _ => compare_floats(self.roughly(), other.roughly()),
        }
    }

    pub fn calculate(&self, operation: Arithmetic, other: &Self) -> Result<Self, Failure> {
        let (Self::Finite(a, a_scale), Self::Finite(b, b_scale)) = (self, other) else {
            let result = calculate_floats(self.roughly(), operation, other.roughly())?;
            return Ok(match operation {
                _ if !result.is_finite() => Self::Special(result),
                Arithmetic::Remainder => self.clone(),
                _ => Self::of(0),
            });
        };
        let scale = *a_scale.max(b_scale);
        let aligned = || (a * ten_to(scale - a_scale), b * ten_to(scale - b_scale));
        let (digits, scale) = match operation {
            Arithmetic::Divide | Arithmetic::Remainder if b.sign() == Sign::NoSign => return Err(DIVISION_BY_ZERO),
            Arithmetic::Add | Arithmetic::Subtract | Arithmetic::Remainder => {
                let (a, b) = aligned();
                (
                    if operation == Arithmetic::Add {
                        a + b
                    } else if operation == Arithmetic::Subtract {
                        a - b
                    } else {
                        a % b
                    },
                    scale,
                )
            }
            Arithmetic::Multiply => {
                let excess = (a_scale + b_scale).saturating_sub(Self::MOST_SCALE);
                (divide_rounding(&(a * b), &ten_to(excess)), a_scale + b_scale - excess)
            }
            Arithmetic::Divide => {
                let (a_weight, a_group) = leading_group(a, *a_scale);
                let (b_weight, b_group) = leading_group(b, *b_scale);
                let weight = a_weight - b_weight - i64::from(a_group <= b_group);
                let (a, b) = aligned();
                let scale = (16 - 4 * weight).max(scale.into()).min(1000) as u32;
                (divide_rounding(&(a * ten_to(scale)), &b), scale)
            }
        };
        if digits.bits() > Self::MOST_BITS { Err(OUT_OF_RANGE) } else { Ok(Self::Finite(digits, scale)) }
    }
}

impl fmt::Display for Numeric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (digits, scale) = match self {
            Self::Special(value) => return f.write_str(&show_float(*value, false)),
            Self::Finite(digits, scale) => (digits, *scale as usize),
        };
        let text = format!("{:0>1$}", digits.magnitude().to_string(), scale + 1);
        let (whole, fraction) = text.split_at(text.len() - scale);
        let sign = if digits.sign() == Sign::Minus { "-" } else { "" };
        write!(f, "{sign}{whole}{}{fraction}", if scale > 0 { "." } else { "" })
    }
}

/// NaN equals itself, and is greater than all else.
pub(crate) fn compare_floats(a: f64, b: f64) -> Ordering {
    a.partial_cmp(&b).unwrap_or_else(|| a.is_nan().cmp(&b.is_nan()))
}

pub fn calculate_floats(a: f64, operation: Arithmetic, b: f64) -> Result<f64, Failure> {
    let result = match operation {
        Arithmetic::Divide | Arithmetic::Remainder if b == 0.0 && !a.is_nan() => {
            return Err(DIVISION_BY_ZERO);
        }
        Arithmetic::Add => a + b,
        Arithmetic::Subtract => a - b,
        Arithmetic::Multiply => a * b,
        Arithmetic::Divide => a / b,
        Arithmetic::Remainder => a % b,
    };
    let scales = matches!(operation, Arithmetic::Multiply | Arithmetic::Divide);
    let is_lost = result.is_infinite() || scales && result == 0.0 && a != 0.0 && b != 0.0;
    if is_lost && a.is_finite() && b.is_finite() { Err(OUT_OF_RANGE) } else { Ok(result) }
}

pub fn to_single(value: f64) -> Result<f64, Failure> {
    let single = f64::from(value as f32);
    if single.is_infinite() == value.is_infinite() && (single == 0.0) == (value == 0.0) {
        Ok(single)
    } else {
        Err(OUT_OF_RANGE)
    }
}

pub fn calculate_integers(a: i64, operation: Arithmetic, b: i64) -> Result<i64, Failure> {
    match operation {
        Arithmetic::Divide | Arithmetic::Remainder if b == 0 => return Err(DIVISION_BY_ZERO),
        Arithmetic::Add => a.checked_add(b),
        Arithmetic::Subtract => a.checked_sub(b),
        Arithmetic::Multiply => a.checked_mul(b),
        Arithmetic::Divide => a.checked_div(b),
        Arithmetic::Remainder => Some(a.wrapping_rem(b)),
    }
    .ok_or(OUT_OF_RANGE)
}

/// The shortest text that reads back the same.
pub(crate) fn show_float(value: f64, single: bool) -> String {
    if !value.is_finite() {
        return if value.is_nan() {
            "NaN"
        } else if value > 0.0 {
            "Infinity"
        } else {
            "-Infinity"
        }
        .into();
    }
    let (plain, scientific) = if single {
        (format!("{}", value as f32), format!("{:e}", value as f32))
    } else {
        (format!("{value}"), format!("{value:e}"))
    };
    let (mantissa, exponent) = scientific.split_once('e').unwrap_or((&scientific, "0"));
    match exponent.parse::<i32>().unwrap_or(0) {
        exponent if (-4..if single { 6 } else { 15 }).contains(&exponent) => plain,
        exponent => format!("{mantissa}e{exponent:+03}"),
    }
}

/// Why an expression has no value for a row. It never shows the row, which may be one to mask.
pub type Failure = &'static str;

impl Default for Numeric {
    fn default() -> Self {
        Self::of(0)
    }
}

impl PartialEq for Numeric {
    fn eq(&self, other: &Self) -> bool {
        self.compare(other).is_eq()
    }
}

/// A sum that overflows is infinite.
impl std::ops::AddAssign<&Numeric> for Numeric {
    fn add_assign(&mut self, other: &Self) {
        *self =
            self.calculate(Arithmetic::Add, other).unwrap_or_else(|_| Self::Special(self.roughly() * f64::INFINITY));
    }
}
