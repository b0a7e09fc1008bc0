//! Numbers for people to read.

/// With three or more significant digits, or a dash for none.
pub fn figure(number: impl Into<Option<f64>>) -> String {
    match number.into().filter(|number| number.is_finite()) {
        None => "–".into(),
        Some(0.0) => "0".into(),
        Some(number) if !(1e-4..1e7).contains(&number.abs()) => format!("{number:.1e}"),
        Some(number) if number.abs() >= 1.0 => format!("{number:.*}", if number.abs() < 1000.0 { 2 } else { 0 }),
        Some(number) => format!("{number:.*}", (2.0 - number.abs().log10().floor()) as usize),
    }
}

/// Such as `1.5M` or `0.02`.
pub fn short(number: f64) -> String {
    let units = [(1e9, "B"), (1e6, "M"), (1e3, "k")];
    let (scale, unit) = units.into_iter().find(|&(scale, _)| number >= scale).unwrap_or((1.0, ""));
    let digits = figure(number / scale);
    let has_padding = digits.contains('.') && !digits.contains('e');
    format!("{}{unit}", if has_padding { digits.trim_end_matches('0').trim_end_matches('.') } else { &digits })
}

pub fn duration(seconds: f64) -> String {
    match seconds {
        ..1.0 => format!("{:.0} ms", 1e3 * seconds),
        ..120.0 => format!("{seconds:.1} s"),
        _ => format!("{:.1} min", seconds / 60.0),
    }
}

/// A share as a percentage, with its standard error if that is given.
pub fn percent(share: f64, error: Option<f64>) -> String {
    format!("{:.1}%{}", 100.0 * share, error.map_or(String::new(), |error| format!(" ± {:.1}", 100.0 * error)))
}

/// A KL divergence and its 99th percentile, with the digits that they have everywhere.
pub fn divergences(mean: Option<f64>, p99: Option<f64>) -> [String; 2] {
    [(mean, 4), (p99, 3)].map(|(number, digits)| number.map_or("–".into(), |number| format!("{number:.digits$}")))
}
