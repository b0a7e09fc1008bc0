//! The engine under load: chunks, shared prefixes, preemption, and steps that run ahead of the host.

use std::path::Path;

use tb_prune_host::Result;
use tb_prune_host::internals::*;

use crate::suite::{Suite, Target};

const CONTEXT: usize = 256;
const BUILT_IN: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../host/assets/tiny-llama");

pub fn add_to(suite: &mut Suite) {
    if suite.target == Target::Simulated {
        suite.add("batching::chunks_and_shared_pages_change_no_logprob", |engine| {
            chunks_change_no_logprob(engine).unwrap()
        });
    } else if suite.target != Target::Cpu(tb_prune_host::CpuTier::Scalar) {
        suite.add("batching::load_changes_no_logprob", |engine| {
            load_changes_no_logprob(engine, BUILT_IN.as_ref()).unwrap()
        });
        suite.add("batching::running_ahead_changes_no_token", |engine| running_ahead_changes_no_token(engine).unwrap());
    }
}

/// A model, and a decoder for each shape.
fn load<const N: usize>(
    engine: &mut Engine,
    model: &Path,
    shapes: [DecoderShape; N],
) -> Result<(Network, [Decoder; N])> {
    let checkpoint = Checkpoint::open(model)?;
    let (spec, arena) = (&Model::new(&checkpoint)?.spec, &mut Arena::default());
    let (network, transfer) = (Network::new(arena, spec, 0, BlockLayout::DENSE), Transfer::new(arena));
    let decoders = shapes.map(|shape| Decoder::new(arena, spec, shape, KernelPolicy::LowLatency));
    engine.reserve(arena)?;
    network.load(engine, transfer, &checkpoint).map(|()| (network, decoders))
}

fn answer(runner: &mut Runner<usize>, requests: &[Request]) -> Result<Vec<Vec<Token>>> {
    let mut answers = vec![Vec::new(); requests.len()];
    requests.iter().enumerate().try_for_each(|(index, request)| runner.submit(request.clone(), index))?;
    runner.finish(|index, token| token.map(|token| answers[*index].push(token))).map(|()| answers)
}

fn drawn(prompt: &[u32], max_tokens: usize, seed: u64) -> Request {
    Request {
        sampling: Sampling { temperature: 1.0, seed, ..Sampling::GREEDY },
        ..Request::new(prompt.into(), max_tokens)
    }
}

fn ids(tokens: &[Token]) -> Vec<u32> {
    tokens.iter().map(|token| token.id).collect()
}

/// Each answer must score the same in one pass over its whole text.
fn compare(busy: &mut Runner<usize>, alone: &mut Runner<usize>, requests: &[Request]) -> Result<()> {
    for (request, tokens) in requests.iter().zip(answer(busy, requests)?) {
        let text = [request.prompt.clone(), ids(&tokens)].concat();
        let whole = Request { logprobs: Some(0), scores_prompt: true, ..Request::new(text, 1) };
        let wanted = answer(alone, &[whole])?.remove(0).remove(0).prompt_logprobs;
        let found = Vec::from_iter(tokens[0].prompt_logprobs.iter().chain(tokens.iter().flat_map(|own| &own.logprobs)));
        assert_eq!(found.len(), request.max_tokens + if request.scores_prompt { request.prompt.len() - 1 } else { 0 });
        let errors = found.iter().rev().zip(wanted.iter().rev()).map(|(found, wanted)| (found.own - wanted.own).abs());
        let worst = errors.max_by(f32::total_cmp).unwrap();
        assert!(worst < 0.2, "off by {worst} for {request:?}");
    }
    Ok(())
}

/// Few enough steps for the simulator, which then runs each kernel of a GPU's steps.
fn chunks_change_no_logprob(engine: &mut Engine) -> Result<()> {
    let (network, decoders) =
        load(engine, BUILT_IN.as_ref(), [DecoderShape::new(2, 128, 64), DecoderShape::new(1, 128, 128)])?;
    let [busy, alone] = decoders.each_ref().map(|decoder| Runner::new(engine, decoder, Weights::Resident(&network)));
    let requests =
        [67, 70].map(|length| Request { logprobs: Some(0), ..drawn(&Vec::from_iter(300..300 + length), 3, 0) });
    compare(&mut busy?, &mut alone?, &requests)
}

/// The cache is far too small for the batch.
pub fn load_changes_no_logprob(engine: &mut Engine, model: &Path) -> Result<()> {
    let shapes = [DecoderShape { pages: 7, ..DecoderShape::new(5, 256, 128) }, DecoderShape::new(1, 256, 256)];
    let (network, decoders) = load(engine, model, shapes)?;
    let [busy, alone] = decoders.each_ref().map(|decoder| Runner::new(engine, decoder, Weights::Resident(&network)));
    let (mut busy, mut alone, mut rng) = (busy?, alone?, fastrand::Rng::with_seed(0));
    let stories = answer(&mut alone, &[1, 2].map(|seed| drawn(&[0], 200, seed)))?;
    let request = |seed| {
        let prompt = ids(&stories[rng.usize(..2)][..rng.usize(1..200)]);
        let max_tokens = rng.usize(1..(CONTEXT - prompt.len()).min(90));
        Request { logprobs: Some(2), scores_prompt: seed % 4 == 0, ..drawn(&prompt, max_tokens, seed) }
    };
    let requests = Vec::from_iter((0..20).map(request));
    compare(&mut busy, &mut alone, &requests)?;
    let load = busy.load();
    assert!(load.preemptions > 0 && load.pages_in_use == 0, "{load:?}");
    assert_eq!(load.reused_tokens == 0, network.spec.has_state());
    Ok(())
}

fn running_ahead_changes_no_token(engine: &mut Engine) -> Result<()> {
    let (network, [decoder]) = load(engine, BUILT_IN.as_ref(), [DecoderShape::new(3, 256, 64)])?;
    let write = |runs_ahead, requests: &[Request]| -> Result<(Vec<Vec<u32>>, usize)> {
        let mut runner = Runner::new(engine, &decoder, Weights::Resident(&network))?;
        let (mut answers, mut waits) = (vec![Vec::new(); requests.len()], 0);
        runner.runs_ahead = runs_ahead;
        requests.iter().enumerate().try_for_each(|(index, request)| runner.submit(request.clone(), index))?;
        while runner.is_busy() {
            runner.step(|index, token| token.map(|token| answers[*index].push(token.id)))?;
            waits += 1;
        }
        Ok((answers, waits))
    };
    let requests = [(1, 150), (7, 61), (30, 100)].map(|(length, most)| drawn(&vec![0; length], most, most as u64));
    let [(wanted, steps), (found, waits)] = [write(false, &requests)?, write(true, &requests)?];
    assert!(found == wanted && steps == 150 && waits < 30, "{steps} {waits}");
    // Of the steps that were taken together, those after a stop token are dropped.
    let text = write(false, &requests[..1])?.0.remove(0);
    for end in (20..40).filter(|&end| !text[..end].contains(&text[end])) {
        assert_eq!(write(true, &[Request { stop_tokens: vec![text[end]], ..requests[0].clone() }])?.0, [&text[..=end]]);
    }
    Ok(())
}
