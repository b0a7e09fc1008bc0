//! Curves, placed in a box of 100 by 100 that the page stretches.

use serde_json::{Value, json};

use super::figures::{figure, short};
use crate::journal::Curve;

struct Axis {
    /// Round values from its start to its end, evenly spaced on it.
    ticks: Vec<f64>,
    is_logarithmic: bool,
}

impl Axis {
    fn new(values: impl Iterator<Item = f64>, may_be_logarithmic: bool) -> Self {
        let (least, most) = values.fold((f64::MAX, 0.0), |(least, most), value| (value.min(least), value.max(most)));
        if may_be_logarithmic && least > 1e-12 && most > 20.0 * least {
            let powers = least.log10().floor() as i32..=most.log10().ceil() as i32;
            return Self { ticks: powers.map(|power| 10f64.powi(power)).collect(), is_logarithmic: true };
        }
        let most = if most > 1e-12 { most } else { 1.0 };
        let power = 10f64.powf((most / 5.0).log10().floor());
        let step = power * [1.0, 2.0, 5.0].into_iter().find(|step| most <= 6.0 * step * power).unwrap_or(10.0);
        Self { ticks: (0..=(most / step).ceil() as u32).map(|n| f64::from(n) * step).collect(), is_logarithmic: false }
    }

    /// From 0 to 100.
    fn place(&self, value: f64) -> f64 {
        let [value, start, end] = [value, self.ticks[0], self.ticks[self.ticks.len() - 1]]
            .map(|value| if self.is_logarithmic { value.ln() } else { value });
        (100.0 * (value - start) / (end - start)).clamp(0.0, 100.0)
    }

    fn marks(&self) -> Value {
        self.ticks.iter().map(|&tick| json!({ "at": self.place(tick), "label": short(tick) })).collect()
    }
}

/// What the page's template draws; `None` if there is nothing.
pub fn chart<'a>(curves: impl Iterator<Item = &'a Curve>) -> Option<Value> {
    let curves = curves.map(|curve| (&curve.name, Vec::from_iter(curve.finite_points())));
    let curves: Vec<_> = curves.filter(|(_, points)| !points.is_empty()).collect();
    let last = curves.len().checked_sub(1)?;
    let [x, y] = [0, 1].map(|axis| Axis::new(curves.iter().flat_map(|(_, all)| all).map(|at| at[axis]), axis == 1));
    let lines = curves.iter().enumerate().map(|(number, (name, points))| {
        let places = points.iter().map(|at| format!("{:.2},{:.2}", x.place(at[0]), 100.0 - y.place(at[1])));
        json!({
            "name": name,
            "change": format!("{} to {}", figure(points[0][1]), figure(points[points.len() - 1][1])),
            // With a step of no length, a lone point shows as a dot.
            "path": format!("M{}h0", Vec::from_iter(places).join(" ")),
            "depth": 100 * number / last.max(1),
        })
    });
    Some(json!({ "x": x.marks(), "y": y.marks(), "lines": Vec::from_iter(lines) }))
}

/// Points of bytes and a divergence, for the page's template to draw.
pub fn scatter(points: &[[f64; 2]]) -> Value {
    let is_small = points.iter().all(|at| at[0] < 1e10);
    let (scale, unit) = if is_small { (f64::from(1 << 20), "MiB") } else { (f64::from(1 << 30), "GiB") };
    let x = Axis::new(points.iter().map(|at| at[0] / scale), false);
    let mut y = Axis::new(points.iter().map(|at| at[1]).filter(|&value| value > 0.0), true);
    // A logarithmic axis has no place for the reference's 0, so it gets one more tick at its foot.
    if y.is_logarithmic {
        y.ticks.insert(0, y.ticks[0] / 10.0);
    }
    let mut marks = y.marks();
    marks[0]["label"] = short(0.0).into();
    let dots = points.iter().map(|at| json!({ "x": x.place(at[0] / scale), "y": 100.0 - y.place(at[1]) }));
    json!({ "x": x.marks(), "y": marks, "lines": [], "dots": Vec::from_iter(dots), "unit": unit })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_reference_lies_at_the_tick_of_no_divergence() {
        let plot = scatter(&[[4e8, 0.0], [2e8, 0.001], [1e8, 0.5]]);
        let labels = Vec::from_iter(plot["y"].as_array().unwrap().iter().map(|mark| mark["label"].as_str().unwrap()));
        assert_eq!(labels, ["0", "0.001", "0.01", "0.1", "1"]);
        assert_eq!([0, 1].map(|dot| plot["dots"][dot]["y"].as_f64().unwrap().round()), [100.0, 75.0]);
    }
}
