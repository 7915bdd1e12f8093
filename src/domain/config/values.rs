//! Parsers for single values: what each kind of setting accepts, and which typos it tolerates.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use crate::domain::util::Secret;

/// A value, or what its author should write instead.
pub type Parsed<T> = Result<ParsedValue<T>, String>;

#[derive(Debug, PartialEq)]
pub struct ParsedValue<T> {
    pub value: T,
    pub warning: Option<ParseWarning>,
}

/// Why a value deserves a warning.
#[derive(Debug, PartialEq)]
pub struct ParseWarning {
    /// Follows `KEY=value` in a sentence.
    pub text: String,
    /// The value that is used, as it should have been written.
    pub used: Option<String>,
    /// Whether the value that is used differs from the intended one.
    pub is_loss: bool,
}

impl ParseWarning {
    pub fn partly_ignored(text: impl Into<String>) -> Self {
        Self { text: text.into(), used: None, is_loss: true }
    }
}

pub fn exact<T>(value: T) -> Parsed<T> {
    Ok(ParsedValue { value, warning: None })
}

/// A value with a typo whose meaning is clear.
pub fn read_as<T>(value: T, used: impl Display) -> Parsed<T> {
    repaired(value, format!("was read as {used}"), used)
}

pub fn repaired<T>(value: T, text: String, used: impl Display) -> Parsed<T> {
    Ok(ParsedValue {
        value,
        warning: Some(ParseWarning { text, used: Some(used.to_string()), is_loss: false }),
    })
}

/// An invalid value, replaced by a valid one that differs from what was meant.
pub fn replaced<T>(value: T, text: String, used: impl Display) -> Parsed<T> {
    Ok(ParsedValue {
        value,
        warning: Some(ParseWarning {
            used: Some(used.to_string()),
            ..ParseWarning::partly_ignored(text)
        }),
    })
}

pub fn text(text: &str) -> Parsed<String> {
    exact(text.to_owned())
}

pub fn secret(text: &str) -> Parsed<Secret> {
    exact(Secret::new(text))
}

pub fn boolean(text: &str) -> Parsed<bool> {
    let value = match text.to_lowercase().as_str() {
        "true" | "t" | "1" | "yes" | "y" | "on" | "enabled" => true,
        "false" | "f" | "0" | "no" | "n" | "off" | "disabled" => false,
        _ => return Err("write true or false".into()),
    };
    match text {
        "true" | "True" | "TRUE" | "t" | "T" | "1" | "false" | "False" | "FALSE" | "f" | "F"
        | "0" => exact(value),
        _ => read_as(value, value),
    }
}

pub fn number<T: FromStr + PartialOrd + Display>(
    range: RangeInclusive<T>,
) -> impl Fn(&str) -> Parsed<T> {
    move |text| match text.parse().ok().filter(|number| range.contains(number)) {
        Some(number) => exact(number),
        None => Err(format!("write a number from {} to {}", range.start(), range.end())),
    }
}

pub fn one_of<T: Copy>(choices: &'static [(&'static str, T)]) -> impl Fn(&str) -> Parsed<T> {
    move |text| {
        let normalized = |text: &str| text.to_lowercase().replace(['-', '_', ' '], "");
        match choices.iter().find(|(name, _)| normalized(name) == normalized(text)) {
            Some(&(name, value)) if name == text => exact(value),
            Some(&(name, value)) => read_as(value, name),
            None => Err(format!(
                "write one of {}",
                choices.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(", ")
            )),
        }
    }
}

/// The number, and its unit in lower case.
fn split_unit(text: &str) -> (&str, String) {
    let end = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    (&text[..end], text[end..].trim().to_lowercase())
}

/// As in Docker's memory sizes, `MB` means the same as `MiB`.
fn bytes_in(unit: &str) -> Option<u64> {
    match unit.strip_suffix('b').unwrap_or(unit) {
        "k" | "ki" => Some(1 << 10),
        "m" | "mi" => Some(1 << 20),
        "g" | "gi" => Some(1 << 30),
        "t" | "ti" => Some(1 << 40),
        _ => None,
    }
}

/// A size of at least 1 KiB. A number without a unit is ambiguous.
pub fn bytes(text: &str) -> Parsed<u64> {
    let (number, unit) = split_unit(text);
    match number.parse::<f64>().ok().zip(bytes_in(&unit)).map(|(it, scale)| it * scale as f64) {
        Some(bytes @ 1024.0..1e18) => exact(bytes as u64),
        _ => Err("write a size with a unit, such as 500MiB or 10GiB".into()),
    }
}

/// ECS's CPU units, of which a vCPU has 1024. A fraction can only mean vCPUs.
pub fn cpu_units(text: &str) -> Parsed<u32> {
    if let Ok(units) = text.parse() {
        return exact(units);
    }
    let (number, unit) = split_unit(text);
    match (number.parse::<f64>(), unit.trim_end_matches('s')) {
        (Ok(vcpus), unit)
            if ["vcpu", "cpu", "core"].contains(&unit) || (vcpus < 1.0 && unit.is_empty()) =>
        {
            let units = (vcpus * 1024.0).round() as u32;
            repaired(units, format!("was read as {units} CPU units"), units)
        }
        _ => Err("write a whole number of CPU units, such as 256 for a quarter of a vCPU".into()),
    }
}

pub fn mebibytes(text: &str) -> Parsed<u32> {
    let (digits, unit) = split_unit(text);
    let scale = if unit.is_empty() { Some(1) } else { bytes_in(&unit).map(|it| (it >> 20) as u32) };
    let scale = scale.filter(|&scale| scale > 0);
    match scale.and_then(|scale| digits.parse::<u32>().ok()?.checked_mul(scale)) {
        Some(size) if unit.is_empty() => exact(size),
        Some(size) => repaired(size, format!("was read as {size} MiB"), size),
        None => Err("write a whole number of MiB".into()),
    }
}

/// A path on the host. Files written for upstream name paths inside its container.
pub fn host_path(text: &str) -> Parsed<PathBuf> {
    const MOUNTS: [(&str, &str); 3] = [
        ("/data", "/var/lib/ecs/data"),
        ("/log", "/var/log/ecs"),
        ("/rotatingcreds", "/root/.aws"),
    ];
    let path = Path::new(text);
    if !path.is_absolute() {
        return Err("write a path that starts with /".into());
    }
    let mounted = |(inside, outside): (&str, &str)| {
        Some(Path::new(outside).join(path.strip_prefix(inside).ok()?))
    };
    match MOUNTS.into_iter().find_map(mounted).map(|path| path.components().collect::<PathBuf>()) {
        Some(path) => repaired(
            path.clone(),
            format!("is a path inside the Go agent's container; {} is used", path.display()),
            path.display(),
        ),
        None => exact(path.to_owned()),
    }
}

/// A URL, or a bare host to be reached by `scheme`.
pub fn url(scheme: &'static str) -> impl Fn(&str) -> Parsed<String> {
    move |text| {
        let url = if text.contains("://") { text.to_owned() } else { format!("{scheme}://{text}") };
        // Outside a password, that is a variable which no shell has expanded.
        let has_variable = url.rsplit('@').next().is_some_and(|place| place.contains('$'));
        match url.parse::<http::Uri>() {
            Ok(uri) if matches!(uri.scheme_str(), Some("http" | "https")) && !has_variable => {
                exact(url)
            }
            _ => Err("write a host name, or an http or https URL".into()),
        }
    }
}

pub fn region(text: &str) -> Parsed<String> {
    let region = text.to_lowercase();
    let is_word = |word: &str| !word.is_empty() && word.bytes().all(|b| b.is_ascii_lowercase());
    let is_region = |(words, number): (&str, &str)| {
        words.contains('-') && words.split('-').all(is_word) && number.parse::<u8>().is_ok()
    };
    if !region.rsplit_once('-').is_some_and(is_region) {
        Err("write a region such as us-west-2, or remove the line to use the instance's own".into())
    } else if region == text {
        exact(region)
    } else {
        read_as(region.clone(), region)
    }
}

pub fn port_range(text: &str) -> Parsed<RangeInclusive<u16>> {
    let ends = text
        .split_once('-')
        .and_then(|(low, high)| Some((low.trim().parse().ok()?, high.trim().parse().ok()?)));
    match ends {
        Some((low @ 1.., high)) if low <= high => exact(low..=high),
        _ => Err("write two ports, such as 49153-65535".into()),
    }
}
