//! Whether a result is good enough, in plain words, and what to try next. docs/judging.md derives the thresholds.

use serde::{Deserialize, Serialize};

use super::tasks::TaskScore;
use crate::types::{Effort, Result, WeightType, quoted, require};

/// A perplexity so many times the dense one is a collapse.
const COLLAPSED_RATIO: f64 = 10.0;
/// So is such a share of broken windows. A sound result can have 2 among 144, and by chance a few more.
const COLLAPSED_SHARE: f64 = 0.05;

/// How much a model has lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Grade {
    /// There was no text to score it on.
    Unmeasured,
    /// Nothing that a task would show.
    Lossless,
    /// Up to three points of accuracy.
    Small,
    /// Several points.
    Noticeable,
    /// Much of what the model knew.
    Large,
    /// It is useless.
    Collapsed,
}

/// The KL divergence below which a result has each grade, and what such a model has lost.
const GRADES: [(f64, Grade, &str); 4] = [
    (0.01, Grade::Lossless, "Tasks should show no loss."),
    (0.1, Grade::Small, "Expect up to 3 points less on tasks."),
    (0.2, Grade::Noticeable, "Expect some 3 to 7 points less on tasks."),
    (f64::INFINITY, Grade::Large, "Expect over 7 points less on tasks."),
];

impl Grade {
    /// Such as `A small loss`.
    pub fn headline(self) -> &'static str {
        match self {
            Self::Unmeasured => "Not measured",
            Self::Lossless => "As good as lossless",
            Self::Small => "A small loss",
            Self::Noticeable => "A noticeable loss",
            Self::Large => "A large loss",
            Self::Collapsed => "This model has collapsed",
        }
    }
}

/// From a model's perplexity over the dense one, and its share of broken windows.
pub fn has_collapsed(perplexity_ratio: f64, broken_share: f64) -> bool {
    perplexity_ratio > COLLAPSED_RATIO || broken_share > COLLAPSED_SHARE
}

/// How good a result is, and what to try next.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Verdict {
    /// By its KL divergence from the dense model.
    pub grade: Grade,
    /// The grade in words, with what it rests on.
    pub summary: String,
    /// What to do next, and why.
    pub advice: String,
    /// The command for that, quoted for a POSIX shell.
    pub command: String,
}

/// What a verdict rests on.
pub struct Evidence<'a> {
    /// The mean KL divergence, if it was measured and is finite.
    pub kl: Option<f64>,
    /// A stage that version 0.3 scored has none.
    pub kl_p99: Option<f64>,
    pub has_collapsed: bool,
    pub tasks: &'a [TaskScore],
}

/// How a result was made, as far as that is known.
pub struct Making<'a> {
    /// The dense model as it was named, unless it is the built-in one.
    pub dense: Option<&'a str>,
    pub result: &'a str,
    pub is_pruned: bool,
    pub weights: Option<WeightType>,
    /// The bytes of `--size`.
    pub size: Option<u64>,
    pub effort: Option<Effort>,
}

impl Verdict {
    pub(crate) fn new(evidence: &Evidence, making: &Making) -> Self {
        let graded = evidence.kl.and_then(|kl| GRADES.into_iter().find(|&(bound, ..)| kl < bound));
        let (grade, expected) = match graded {
            _ if evidence.has_collapsed => (Grade::Collapsed, "Do not ship it."),
            Some((_, grade, expected)) => (grade, expected),
            None => (Grade::Unmeasured, "It was not scored on any text."),
        };
        let tail = evidence.kl_p99.map_or(String::new(), |p99| format!(", with a 99th percentile of {p99:.3}"));
        let kl = evidence.kl.map(|mean| format!("Its KL divergence from the dense model is {mean:.4}{tail}."));
        let measured = about_tasks(evidence.tasks);
        let expected = (measured.is_none() || graded.is_none() || evidence.has_collapsed).then(|| expected.into());
        let sentences = [Some(format!("{}.", grade.headline())), kl, measured, expected];
        let (advice, command) = making.next_step(grade);
        Self {
            grade,
            summary: Vec::from_iter(sentences.into_iter().flatten()).join(" "),
            advice: advice.into(),
            command,
        }
    }

    /// The summary after its headline.
    pub(crate) fn reasons(&self) -> &str {
        self.summary.split_once(". ").map_or("", |(_, reasons)| reasons)
    }
}

fn about_tasks(tasks: &[TaskScore]) -> Option<String> {
    let mean = |figure: fn(&TaskScore) -> Option<f64>| {
        Some(100.0 * tasks.iter().map(figure).sum::<Option<f64>>()? / tasks.len() as f64).filter(|_| !tasks.is_empty())
    };
    let [dense, own, flipped] =
        [mean(|own| own.reference_accuracy)?, mean(|own| Some(own.accuracy))?, mean(|own| own.flipped)?];
    Some(format!(
        "Mean accuracy on the tasks went from {dense:.1}% to {own:.1}%, and {flipped:.1}% of the answers flipped."
    ))
}

impl Making<'_> {
    fn next_step(&self, grade: Grade) -> (&'static str, String) {
        // A leading dash would make a flag of a name.
        let word = |name: &str| quoted(format!("{}{name}", if name.starts_with('-') { "./" } else { "" }).as_bytes());
        let (result, dense) = (word(self.result), self.dense.map(word));
        let flag = |name: &str| dense.as_ref().map_or(String::new(), |dense| format!(" --{name} {dense}"));
        let quantize = || format!("tb-prune quantize{}", flag("model"));
        // The next result goes beside this one, as the same kind of file.
        let (stem, end) = self.result.strip_suffix(".gguf").map_or((self.result, ""), |stem| (stem, ".gguf"));
        let output = word(&format!("{}-next{end}", stem.trim_end_matches('/')));
        let again = |flags: String| format!("{} {flags} --output {output}", quantize());
        let [same, wider] = match (self.size, self.weights.unwrap_or(WeightType::Int4)) {
            (Some(size), _) => [size, size.saturating_add(size / 5)].map(|size| format!("--size {size}")),
            (_, WeightType::Iq4) if end.is_empty() => {
                ["iq4 --format packed", "int8"].map(|own| format!("--weights {own}"))
            }
            (_, WeightType::Int3) => ["int3", "int4"].map(|own| format!("--weights {own}")),
            (_, own) => [own, WeightType::Int8].map(|own| format!("--weights {own}")),
        };
        let is_widest = matches!(self.weights, Some(WeightType::Int8 | WeightType::Fp8));
        match grade {
            Grade::Unmeasured => {
                ("Score it before you rely on it:", format!("tb-prune eval {result}{} --text FILE", flag("reference")))
            }
            Grade::Lossless | Grade::Small => (
                "Check it on prompts of your own:",
                match &dense {
                    Some(dense) => format!("tb-prune compare {dense} {result} --prompts FILE --output compare.html"),
                    None => format!("tb-prune generate {result} --prompt TEXT"),
                },
            ),
            _ if self.is_pruned => (
                "Unless you need sparse arithmetic, quantize alone, which loses far less and is smaller. \
                 If you do, `tb-prune recover` wins some of the loss back.",
                quantize(),
            ),
            _ if is_widest || grade == Grade::Noticeable && self.effort == Some(Effort::Fast) => {
                ("More effort wins some of it back, at the same size:", again(same + " --effort max"))
            }
            _ => ("Wider weights lose less:", again(wider)),
        }
    }
}

/// The outcome of `--max-kl`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Gate {
    /// The most KL divergence that passes.
    pub max_kl: f64,
    /// Whether the model was scored, and is within that.
    pub passed: bool,
}

impl Gate {
    pub(crate) fn check(max_kl: Option<f64>) -> Result<()> {
        let is_valid = max_kl.is_none_or(|most| most.is_finite() && most >= 0.0);
        require(&[(is_valid, "--max-kl must be a number of nats from 0 up, such as 0.1")])
    }

    pub(crate) fn judge(max_kl: Option<f64>, kl: Option<f64>) -> Option<Self> {
        max_kl.map(|max_kl| Self { max_kl, passed: kl.is_some_and(|kl| kl <= max_kl) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_grade_promises_what_measured_results_lost() {
        // A job's KL divergence and the mean points that it lost on tasks, measured as docs/quality.md says.
        let small = [(0.020, 0.8), (0.032, 1.3), (0.035, 1.1), (0.046, 1.5), (0.096, 1.5)];
        let noticeable = [(0.132, 4.7), (0.152, 4.0), (0.169, 5.1), (0.187, 5.3)];
        let large = [(0.215, 8.1), (0.256, 10.8), (0.352, 16.1), (0.405, 9.3)];
        for (kl, points) in small.into_iter().chain(noticeable).chain(large) {
            let wanted =
                [Grade::Small, Grade::Noticeable, Grade::Large][[3.0, 7.0].partition_point(|&most| most < points)];
            assert_eq!(GRADES.into_iter().find(|own| kl < own.0).unwrap().1, wanted, "{kl}");
        }
        assert_eq!([3.0, 8.0].map(|broken| has_collapsed(1.4, broken / 144.0)), [false, true]);
    }

    #[test]
    fn the_advice_follows_the_grade_and_names_stay_words() {
        let verdict = |kl: f64, is_pruned, weights: &str| {
            let (weights, effort) = (weights.parse().ok(), Some(Effort::Balanced));
            let evidence =
                Evidence { kl: kl.is_finite().then_some(kl), kl_p99: None, has_collapsed: kl > 3.0, tasks: &[] };
            let own = Verdict::new(
                &evidence,
                &Making { dense: Some("-a b"), result: "$r", is_pruned, weights, size: None, effort },
            );
            (own.grade, own.command)
        };
        let quantize = |flags| format!("tb-prune quantize --model './-a b'{flags}");
        assert_eq!(verdict(0.6, true, ""), (Grade::Large, quantize("")));
        assert_eq!(verdict(0.15, false, "int3"), (Grade::Noticeable, quantize(" --weights int4 --output '$r-next'")));
        assert_eq!(
            verdict(f64::INFINITY, false, "int4"),
            (Grade::Collapsed, quantize(" --weights int8 --output '$r-next'"))
        );
        assert_eq!(verdict(f64::NAN, true, "").0, Grade::Unmeasured);
        let (grade, command) = verdict(0.001, false, "int8");
        assert!(grade == Grade::Lossless && command.starts_with("tb-prune compare './-a b' '$r' "));
    }
}
