//! A job as the command line that asks for it.

use std::ffi::OsStr;
use std::fmt::Display;

use super::settings::Job;
use crate::stages::Storage;
use crate::types::{CoringSettings, CpuTier, EhapSettings, IndexOverrides, Plan, TuningSettings, quoted};

impl Job {
    /// The command for a POSIX shell. It names the device that was used and its CPU tier, which decide the defaults and
    /// the arithmetic, and it has the tokens that were distilled on in place of minutes.
    pub(crate) fn command(&self, plan: &Plan, tier: Option<CpuTier>, distilled_tokens: u64) -> String {
        // Every struct is taken apart whole, so that a new setting cannot be forgotten.
        let Self {
            model,
            teacher,
            mock_size,
            sparsity,
            weights,
            size,
            group_size,
            embeddings,
            positive_scales,
            output,
            format,
            storage,
            method,
            keep_order,
            ehap,
            fisher,
            coring,
            effort,
            tuning,
            calibration,
            text_field,
            save_calibration,
            tasks,
            max_kl,
            max_memory,
            samples,
            seq_len,
            seed,
            device: _,
            rank,
            include,
            exclude,
            force: _,
            resume: _,
        } = self;
        let subcommand =
            [(self.only_quantizes(), " quantize"), (self.recovers(), " recover")].into_iter().find(|own| own.0);
        let mut line = Line(format!("tb-prune{}", subcommand.map_or("", |own| own.1)));
        line.names("model", model).names("teacher", teacher).values("mock-size", mock_size);
        line.values("sparsity", subcommand.is_none().then_some(sparsity)).values("weights", weights);
        line.values("size", size).values("group-size", group_size).values("embeddings", embeddings);
        line.switch("positive-scales", *positive_scales);
        line.values("method", method.filter(|_| !self.recovers()))
            .values("effort", effort)
            .switch("keep-order", *keep_order);
        line.names("calibration", calibration).names("text-field", text_field);
        line.names("save-calibration", save_calibration).values("samples", samples).values("seq-len", seq_len);
        line.names("tasks", tasks).values("max-kl", max_kl);
        line.names("include", include).names("exclude", exclude).names("fisher", fisher).values("seed", [seed]);
        let TuningSettings { optimizer, epochs, minutes, distill_tokens } = *tuning;
        let tokens = distill_tokens.or((distilled_tokens > 0).then_some(distilled_tokens));
        let usual = TuningSettings::default();
        line.values("optimizer", (optimizer != usual.optimizer).then_some(optimizer)).values("epochs", epochs);
        line.values("minutes", (tokens.is_none() && minutes != usual.minutes).then_some(minutes));
        line.values("distill-tokens", tokens);
        if let Some(settings) = ehap {
            line.ehap(settings);
        }
        if let Some(CoringSettings { selection, rounds, redistribution }) = coring {
            line.values("selection", [selection]).values("swap-rounds", [rounds]);
            line.values("redistribution", [redistribution]);
        }
        let tier = tier.map_or(String::new(), |tier| format!(":{tier}"));
        line.values("device", [plan.device.clone() + &tier]).values("max-memory", max_memory);
        let is_local = rank.local_count == Some(rank.count);
        line.values("gpus", (is_local && !rank.is_alone()).then_some(rank.count));
        line.switch("distributed", !is_local && !rank.is_alone());
        line.values("format", format).storage(storage);
        line.names("output", output);
        line.0
    }
}

struct Line(String);

impl Line {
    fn switch(&mut self, flag: &str, is_on: bool) -> &mut Self {
        self.0.extend(is_on.then(|| format!(" --{flag}")));
        self
    }

    /// The flag once for each name.
    fn names(&mut self, flag: &str, names: impl IntoIterator<Item = impl AsRef<OsStr>>) -> &mut Self {
        for name in names {
            let bytes = name.as_ref().as_encoded_bytes();
            self.0 += &format!(" --{flag}{}{}", if bytes.starts_with(b"-") { '=' } else { ' ' }, quoted(bytes));
        }
        self
    }

    fn values(&mut self, flag: &str, values: impl IntoIterator<Item = impl Display>) -> &mut Self {
        self.names(flag, values.into_iter().map(|value| value.to_string()))
    }

    fn ehap(&mut self, settings: &EhapSettings) {
        let EhapSettings {
            damping,
            absolute_damping,
            ema_decay,
            normalize_fisher,
            score,
            strategy,
            rounds,
            compensation,
            block_size,
            history,
            off_diagonal,
        } = *settings;
        self.values("strategy", [strategy]).values("score", [score]).values("damping", [damping]);
        self.switch("absolute-damping", absolute_damping).switch("normalize-fisher", normalize_fisher);
        self.values("ema-decay", [ema_decay]).values("compensation", [compensation]).values("rounds", [rounds]);
        self.values("obs-block-size", [block_size]).values("gradient-history", [history]);
        self.values("obs-off-diagonal", [off_diagonal]);
    }

    fn storage(&mut self, Storage { dtype, tbm_only, index }: &Storage) {
        let IndexOverrides {
            architecture,
            num_layers,
            hidden_size,
            num_heads,
            num_kv_heads,
            intermediate_size,
            vocab_size,
            max_seq_len,
            norm_eps,
            rope_theta,
        } = index;
        self.values("dtype", dtype).switch("tbm-only", *tbm_only).names("architecture", architecture);
        self.values("num-layers", num_layers).values("hidden-size", hidden_size).values("num-heads", num_heads);
        self.values("num-kv-heads", num_kv_heads).values("intermediate-size", intermediate_size);
        self.values("vocab-size", vocab_size).values("max-seq-len", max_seq_len);
        self.values("norm-eps", norm_eps).values("rope-theta", rope_theta);
    }
}
