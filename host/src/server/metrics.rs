//! What `/metrics` shows to Prometheus.

use std::sync::Arc;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Metric, Registry};

use crate::inference::Load;

pub struct Metrics {
    registry: Registry,
    pub responses: Family<[(&'static str, u16); 1], Counter>,
    pub prompt_tokens: Counter,
    pub written_tokens: Counter,
    pub first_token_seconds: Histogram,
    pub next_token_seconds: Histogram,
    reused_tokens: Counter,
    preemptions: Counter,
    running: Gauge,
    waiting: Gauge,
    pages_in_use: Gauge,
}

fn register<M: Metric + Clone>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M {
    registry.register(name, help, metric.clone());
    metric
}

impl Metrics {
    pub fn new(pages: u64) -> Arc<Self> {
        let mut registry = Registry::with_prefix("tb_prune");
        let (all, seconds) = (&mut registry, || Histogram::new(exponential_buckets(0.001, 2.0, 17)));
        register(all, "cache_pages", "Pages in the KV cache", <Gauge>::default()).set(pages as i64);
        Arc::new(Self {
            responses: register(all, "responses", "HTTP responses by status", Family::default()),
            prompt_tokens: register(all, "prompt_tokens", "Tokens in the prompts of all sequences", Counter::default()),
            written_tokens: register(all, "written_tokens", "Tokens that the model wrote", Counter::default()),
            first_token_seconds: register(all, "first_token_seconds", "From a request to its first token", seconds()),
            next_token_seconds: register(all, "next_token_seconds", "From one token to the next", seconds()),
            reused_tokens: register(all, "reused_tokens", "Tokens that were found in the cache", Counter::default()),
            preemptions: register(all, "preemptions", "Sequences that gave up their pages", Counter::default()),
            running: register(all, "running_sequences", "Sequences in the batch", Gauge::default()),
            waiting: register(all, "waiting_sequences", "Sequences in the queue", Gauge::default()),
            pages_in_use: register(all, "cache_pages_in_use", "Pages that running sequences have", Gauge::default()),
            registry,
        })
    }

    pub fn show(&self, load: Load) {
        self.reused_tokens.inc_by(load.reused_tokens - self.reused_tokens.get());
        self.preemptions.inc_by(load.preemptions - self.preemptions.get());
        self.running.set(load.running as i64);
        self.waiting.set(load.waiting as i64);
        self.pages_in_use.set(load.pages_in_use as i64);
    }

    /// In the OpenMetrics text format.
    pub fn text(&self) -> String {
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &self.registry).expect("a string takes any text");
        text
    }
}
