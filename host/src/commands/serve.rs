//! An OpenAI-compatible server for one model.

use std::net::TcpListener;
use std::path::PathBuf;

use super::loading::{self, Loader};
use super::pool::in_pool;
use crate::inference::{DecoderShape, Prompts};
use crate::model::{Model, PAGE};
use crate::server::{self, Access, Served};
use crate::types::{DeviceChoice, Error, Level, Observer, Result, human_bytes, require};

/// The tokens in a CPU's cache, unless the context is longer. Its memory is not the server's alone, as a GPU's is.
const CPU_CACHE_TOKENS: u64 = 16384;

/// A model to serve. It has no `Debug`, so that the key stays out of logs.
#[derive(Clone)]
#[non_exhaustive]
pub struct ServeJob {
    /// As for [`Job::model`](crate::Job::model), in any format.
    pub model: PathBuf,
    /// What clients call it; by default `model`, as it is written.
    pub name: Option<String>,
    /// The address or host name to listen on.
    pub host: String,
    /// With 0, a free one is taken.
    pub port: u16,
    /// What clients must send as a bearer token.
    pub api_key: Option<String>,
    /// The most tokens in a prompt and its answer; by default the model's context, as far as the cache holds it.
    pub context: Option<u64>,
    /// The tokens in the KV cache; by default what the batch can use, as far as the memory allows.
    pub cache_tokens: Option<u64>,
    /// The most sequences in a step; by default 128 on a GPU and 16 on a CPU.
    pub max_batch: Option<u64>,
    /// The most sequences beyond those, before requests are refused.
    pub max_queue: u64,
    /// The most tokens of prompts in a step; by default 2048 on a GPU and 512 on a CPU.
    pub prefill_chunk: Option<u64>,
    /// Uses the dense kernels even for 2:4 and quantized layers.
    pub dense: bool,
    /// Where the arithmetic runs.
    pub device: DeviceChoice,
}

impl ServeJob {
    /// On port 8000 of this machine alone, on the best device.
    pub fn new(model: impl Into<PathBuf>) -> Self {
        Self {
            model: model.into(),
            name: None,
            host: "127.0.0.1".into(),
            port: 8000,
            api_key: None,
            context: None,
            cache_tokens: None,
            max_batch: None,
            max_queue: 1024,
            prefill_chunk: None,
            dense: false,
            device: DeviceChoice::Auto,
        }
    }

    fn check(&self) -> Result<()> {
        let is_header = |key: &String| !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_graphic());
        let is_within = |value: Option<u64>, least, most| value.is_none_or(|value| (least..=most).contains(&value));
        require(&[
            (
                self.api_key.iter().all(is_header),
                "--api-key must be ASCII letters, digits or punctuation, and not empty",
            ),
            (is_within(self.max_batch, 1, 4096), "--max-batch must be from 1 to 4096"),
            (self.max_queue <= 1 << 16, "--max-queue must be at most 65536"),
            (is_within(self.prefill_chunk, 64, 1 << 16), "--prefill-chunk must be from 64 to 65536"),
            (is_within(self.cache_tokens, 64, 1 << 30), "--cache-tokens must be from 64 to 1073741824"),
            (
                self.context.zip(self.cache_tokens).is_none_or(|(own, all)| own <= all),
                "--context must be at most --cache-tokens",
            ),
        ])
    }

    /// What the user asked for, and else what fits.
    fn shape(&self, loader: &Loader, context: u64) -> DecoderShape {
        let (is_gpu, page) = (loader.engine.info().is_gpu, PAGE as u64);
        let sequences = self.max_batch.unwrap_or(if is_gpu { 128 } else { 16 });
        let chunk_tokens = self.prefill_chunk.unwrap_or(loader.usual_chunk_tokens()).min(sequences * context);
        let whole = DecoderShape::new(sequences, context, chunk_tokens);
        let most_tokens = if is_gpu { 1 << 30 } else { CPU_CACHE_TOKENS.max(context) };
        let fitting = || loader.fit(DecoderShape { pages: whole.pages.min(most_tokens.div_ceil(page)), ..whole }).pages;
        let pages = self.cache_tokens.map_or_else(fitting, |tokens| tokens.div_ceil(page));
        let pages = pages.max(self.context.unwrap_or(0).div_ceil(page));
        DecoderShape { pages, seq_len: context.min(pages * page), ..whole }
    }
}

/// Serves a model until the observer cancels, and then finishes the requests that it has taken.
///
/// The observer gets [`Event::Listening`](crate::Event::Listening) once requests can be sent.
pub fn serve(job: &ServeJob, observer: &dyn Observer) -> Result<()> {
    job.check()?;
    // A port that is taken is found before the model is loaded.
    let unusable = |why| {
        Error::Usage(format!("cannot listen on {} at port {}: {why}; try another --host or --port", job.host, job.port))
    };
    let listener = TcpListener::bind((&job.host[..], job.port)).map_err(unusable)?;
    if job.api_key.is_none() && !listener.local_addr().map_err(unusable)?.ip().to_canonical().is_loopback() {
        observer.say(Level::Warn, format!("anyone who can reach {} can use this server; set --api-key", job.host));
    }
    in_pool(|| {
        let checkpoint = loading::open(&job.model, observer)?;
        let model = Model::new(&checkpoint)?;
        let (spec, prompts) = (&model.spec, Prompts::of(&model)?);
        let wanted = job.context.unwrap_or(spec.usual_context());
        let limits = format!("--context must be from 2 to the model's {}", spec.context_length);
        require(&[((2..=spec.context_length).contains(&wanted), &limits)])?;
        let loader = Loader::new(&model, job.device, job.dense, observer)?;
        let shape @ DecoderShape { sequences, seq_len, pages, .. } = job.shape(&loader, wanted);
        let (engine, generator) =
            loader.load(shape, "lower --context, --cache-tokens or --max-batch, or quantize the model")?;
        observer.stop_if_cancelled()?;
        if seq_len < wanted {
            observer.say(
                Level::Warn,
                format!("the KV cache holds a context of only {seq_len} of the model's {wanted} tokens"),
            );
        }
        let name = job.name.clone().unwrap_or_else(|| job.model.display().to_string());
        let (tokens, bytes) = (pages * PAGE as u64, human_bytes(pages * DecoderShape::page_bytes(spec)));
        let sizes =
            format!("a context of {seq_len}, batches of {sequences} and a KV cache of {tokens} tokens ({bytes})");
        observer.say(Level::Info, format!("serving {name} on {}, with {sizes}", engine.info().id));
        let served = Served { name, prompts, vocabulary: spec.vocab_size as u32, context: seq_len as usize, pages };
        let access = Access { api_key: job.api_key.as_deref(), sequences: (sequences + job.max_queue) as usize };
        server::run(listener, generator.start(&engine)?, served, access, observer)
    })
}
