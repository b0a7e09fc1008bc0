use fastrand::Rng;

use super::*;

/// Stands for the keys and values of a text's last token, which depend on all of the text.
fn digest(tokens: &[u32]) -> u64 {
    xxhash_rust::xxh3::xxh3_64(bytemuck::cast_slice(tokens))
}

/// Runs a step on a cache of digests, and checks that each sequence finds its own text there.
fn step(scheduler: &mut Scheduler<u32>, cache: &mut [u64]) -> Vec<Share> {
    let shares = scheduler.schedule();
    let slot = |own: &Sequence<u32>, at: usize| own.table.pages[at / PAGE] as usize * PAGE + at % PAGE;
    for Share { sequence, positions } in &shares {
        let own = &scheduler.running[*sequence];
        positions.clone().for_each(|at| cache[slot(own, at)] = digest(&own.tokens[..=at]));
    }
    for Share { sequence, positions } in &shares {
        let own = &mut scheduler.running[*sequence];
        assert!((0..positions.end).all(|at| cache[slot(own, at)] == digest(&own.tokens[..=at])));
        if positions.end == own.tokens.len() {
            own.is_done = own.written().len() + 1 == own.request.max_tokens;
            let token = digest(&own.tokens) as u32 % 2;
            scheduler.append(*sequence, token);
        }
    }
    scheduler.remove(|_| false);
    shares
}

#[test]
fn under_any_load_each_sequence_finds_its_own_keys_and_ends_and_no_page_is_lost() {
    let (mut preemptions, mut reused_tokens) = (0, 0);
    for mut rng in (0..40).map(Rng::with_seed) {
        let (pages, batch, chunk) = (rng.usize(5..14), rng.usize(1..7), rng.usize(..4) * PAGE);
        let (mut scheduler, mut cache) = (Scheduler::new(pages, batch, chunk), vec![0; pages * PAGE]);
        let mut submitted = 0;
        while submitted < 30 || !scheduler.running.is_empty() || !scheduler.waiting.is_empty() {
            if submitted < 30 && rng.u32(..8) == 0 {
                // Pages have two kinds of tokens, so the same one follows different prefixes.
                let kinds = [(); 4].map(|()| rng.u32(..2));
                let request =
                    Request::new((0..rng.usize(1..220)).map(|at| kinds[at / PAGE]).collect(), rng.usize(1..100));
                scheduler.submit(Request { scores_prompt: rng.u32(..9) == 0, ..request }, submitted);
                submitted += 1;
            }
            let gone = rng.u32(..2000);
            scheduler.remove(|&owner| owner == gone);
            let has_work = !scheduler.running.is_empty() || !scheduler.waiting.is_empty();
            let shares = step(&mut scheduler, &mut cache);
            let chunks = shares.iter().map(|share| &share.positions).skip_while(|own| own.len() == 1);
            assert!(shares.len() <= batch && has_work != shares.is_empty());
            assert!(chunks.clone().all(|own| own.len() > 1 && own.start % PAGE == 0));
            assert!(chunks.map(Range::len).sum::<usize>() <= chunk);
        }
        let load = scheduler.load();
        assert_eq!(load.pages_in_use, 0);
        (preemptions, reused_tokens) = (preemptions + load.preemptions, reused_tokens + load.reused_tokens);
    }
    assert!(preemptions > 50 && reused_tokens > 10_000, "{preemptions} {reused_tokens}");
}

#[test]
fn a_long_prompt_holds_up_no_decoding_and_its_twin_reads_only_the_last_page() {
    let (mut scheduler, mut cache) = (Scheduler::new(20, 4, 2 * PAGE), vec![0; 20 * PAGE]);
    for (owner, tokens) in [(0, 1), (1, 150), (2, 150)] {
        scheduler.submit(Request::new(vec![7; tokens], 9), owner);
    }
    let mut next = || Vec::from_iter(step(&mut scheduler, &mut cache).into_iter().map(|own| own.positions));
    assert_eq!([next(), next()], [vec![0..1, 0..128], vec![1..2, 128..150, 128..150]]);
}
