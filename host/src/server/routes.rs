//! The routes, the key, and the limits on a body and on the queue.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::{Instant, UNIX_EPOCH};

use axum::body::Bytes;
use axum::extract::rejection::PathRejection;
use axum::extract::{DefaultBodyLimit, FromRequest, Path, Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response, Sse};
use axum::routing::{get, post};
use axum::{Json, Router};
use futures_util::StreamExt;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::Access;
use super::choice::Choice;
use super::error::{ApiError, ApiResult};
use super::metrics::Metrics;
use super::parameters::{Completion, Served};
use super::reply::Reply;
use super::worker::{Client, Job};

const MOST_BODY_BYTES: usize = 8 << 20;

struct Server {
    served: Arc<Served>,
    /// The digest of the key, so that not even its length shows in the time of a comparison.
    key: Option<[u8; 32]>,
    /// One for each sequence that may run or wait.
    places: Arc<Semaphore>,
    all_places: usize,
    jobs: Sender<Job>,
    metrics: Arc<Metrics>,
    started: u64,
}

type Shared = State<Arc<Server>>;

fn now() -> u64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

pub fn router(served: Served, access: Access, jobs: Sender<Job>, metrics: Arc<Metrics>) -> Router {
    let server = Arc::new(Server {
        served: Arc::new(served),
        key: access.api_key.map(|key| Sha256::digest(key).into()),
        places: Arc::new(Semaphore::new(access.sequences)),
        all_places: access.sequences,
        jobs,
        metrics,
        started: now(),
    });
    let api = Router::new()
        .route(
            "/models",
            get(|State(server): Shared| async move { Json(json!({"object": "list", "data": [server.model()]})) }),
        )
        .route("/models/{*name}", get(one_model))
        .route("/completions", post(|server, request| complete(server, request, false)))
        .route("/chat/completions", post(|server, request| complete(server, request, true)));
    let text = [(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")];
    let refuse = |status, code, why: &'static str| move || async move { ApiError::new(status, code, why) };
    // Clients differ in whether `/v1` belongs to the base URL.
    (api.clone().nest("/v1", api))
        .route("/metrics", get(|State(server): Shared| async move { (text, server.metrics.text()) }))
        .route("/health", get(|| async { Json(json!({"status": "ok"})) }))
        .fallback(refuse(
            StatusCode::NOT_FOUND,
            "unknown_url",
            "no such route; try /v1/models, /v1/completions or /v1/chat/completions",
        ))
        .method_not_allowed_fallback(refuse(
            StatusCode::METHOD_NOT_ALLOWED,
            "unknown_method",
            "completions take POST, and the other routes GET",
        ))
        .layer(DefaultBodyLimit::max(MOST_BODY_BYTES))
        .layer(middleware::from_fn_with_state(server.clone(), guard))
        .with_state(server)
}

/// Checks the key, and counts the response. A load balancer has no key, so `/health` needs none.
async fn guard(State(server): Shared, request: Request, next: Next) -> Response {
    let given = request.headers().get(header::AUTHORIZATION).and_then(|value| value.as_bytes().split_at_checked(7));
    let given = given.filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"bearer ")).map_or(&[][..], |(_, key)| key);
    let is_allowed = server.key.is_none_or(|key| key.ct_eq(&Sha256::digest(given)).into());
    let response = if is_allowed || request.uri().path() == "/health" {
        next.run(request).await
    } else {
        let why = "the key is missing or wrong; send the header Authorization: Bearer KEY";
        ApiError::new(StatusCode::UNAUTHORIZED, "invalid_api_key", why).into_response()
    };
    server.metrics.responses.get_or_create(&[("status", response.status().as_u16())]).inc();
    response
}

async fn one_model(State(server): Shared, name: Result<Path<String>, PathRejection>) -> ApiResult<Json<Value>> {
    server.served.require_name(name.as_deref().map_or("", |name| name)).map(|()| Json(server.model()))
}

async fn complete(State(server): Shared, request: Request, is_chat: bool) -> ApiResult<Response> {
    let body = Bytes::from_request(request, &()).await.map_err(|fault| match fault.status() {
        status @ StatusCode::PAYLOAD_TOO_LARGE => ApiError::new(
            status,
            "body_too_large",
            format!("a body may have {} MiB; split the request", MOST_BODY_BYTES >> 20),
        ),
        status => ApiError::new(status, "invalid_body", fault.body_text()),
    })?;
    // A place comes first, so that a full server refuses at once, and tokenizes no more prompts than it has places.
    let (since, place) = (Instant::now(), server.take_places(1)?);
    let started = tokio::task::spawn_blocking(move || {
        let completion = Completion::parse(&server.served, &body, is_chat, server.all_places)?;
        let style = (completion.streams, completion.streams_usage);
        ApiResult::Ok((server.start(completion, place, since)?, style))
    });
    let (reply, (streams, with_usage)) = started.await.map_err(|_| ApiError::stopped())??;
    Ok(match streams {
        true => Sse::new(reply.events(with_usage).map(Ok::<_, Infallible>)).into_response(),
        false => Json(reply.whole().await?).into_response(),
    })
}

impl Server {
    fn model(&self) -> Value {
        let Served { name, context, .. } = &*self.served;
        json!({"id": name, "object": "model", "created": self.started, "owned_by": "tb-prune", "max_model_len": context})
    }

    fn take_places(&self, count: usize) -> ApiResult<OwnedSemaphorePermit> {
        let why = "the queue is full; try again soon, or start the server with a larger --max-queue";
        let full = |_| ApiError::new(StatusCode::TOO_MANY_REQUESTS, "queue_full", why);
        self.places.clone().try_acquire_many_owned(count as u32).map_err(full)
    }

    /// Hands a request's sequences to the model. It has the place of one of them so far.
    fn start(&self, completion: Completion, mut places: OwnedSemaphorePermit, since: Instant) -> ApiResult<Reply> {
        let Completion { is_chat, sequences, prompt_tokens, echoes, writes, stops, .. } = completion;
        places.merge(self.take_places(sequences.len() - 1)?);
        let (has_logprobs, (sender, tokens)) =
            (sequences[0].logprobs.is_some(), tokio::sync::mpsc::unbounded_channel());
        let begin = |(choice, (request, echo)): (usize, (crate::inference::Request, _))| {
            let (own, interest) = Choice::new(&request.prompt, echo, writes, stops.clone());
            let place = places.split(1);
            (own, (request, Client { choice, tokens: sender.clone(), interest, place, since, has_begun: false }))
        };
        let (choices, job) = sequences.into_iter().zip(echoes).enumerate().map(begin).unzip();
        self.jobs.send(job).map_err(|_| ApiError::stopped())?;
        let id = format!("{}-{:032x}", if is_chat { "chatcmpl" } else { "cmpl" }, fastrand::u128(..));
        Ok(Reply {
            served: self.served.clone(),
            id,
            created: now(),
            is_chat,
            has_logprobs,
            prompt_tokens,
            choices,
            tokens,
        })
    }
}
