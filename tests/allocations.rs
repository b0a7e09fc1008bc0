//! A step takes its memory from the arena alone. This test has a process to itself, so every allocation is its own.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use tb_prune_host::internals::cpu::{Cpu, Tier};
use tb_prune_host::internals::*;

static ALLOCATIONS: AtomicU64 = AtomicU64::new(0);

struct Counting;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, SeqCst);
        // SAFETY: the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the same contract.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn a_step_allocates_nothing() -> tb_prune_host::Result<()> {
    let checkpoint = Checkpoint::open(concat!(env!("CARGO_MANIFEST_DIR"), "/../host/assets/tiny-llama").as_ref())?;
    let model = &Model::new(&checkpoint)?;
    let (spec, tokens) = (&model.spec, (0..1024).map(|index| index % 200).collect::<Vec<u32>>());
    let arena = &mut Arena::default();
    let (transfer, embedder) = (Transfer::new(arena), Embedder::new(arena, spec, 1024));
    let block = BlockLayout::DENSE.streamed(arena, spec).remove(0);
    let (rope, activations) = (RopeTables::new(arena, spec, 256), Activations::new(arena, spec, 1024));
    let (residual, gram) = (
        arena.matrix(DType::F32, 1024, spec.hidden_size),
        arena.matrix(DType::F32, spec.hidden_size, spec.hidden_size),
    );
    rayon::scope(move |_| {
        let mut engine = Engine::new(Host::new(Cpu::new(Tier::best())));
        engine.reserve(arena)?;
        embedder.load(&engine, transfer, model.checkpoint)?;
        block.load(&engine, transfer, model.checkpoint)?;
        let pass = Pass::new(&engine, spec, rope, activations)?;
        let step = || {
            embedder.embed(&engine, &tokens, 256, residual)?;
            add_to_gram(&engine, gram, block.mixer.input_of(&pass, ProjectionKind::AttentionOut, residual)?.all, true)?;
            block.forward(&pass, residual)
        };
        // The pool's threads register themselves the first time that they look for work.
        step()?;
        let before = ALLOCATIONS.load(SeqCst);
        (0..5).try_for_each(|_| step())?;
        assert_eq!(ALLOCATIONS.load(SeqCst) - before, 0);
        assert!(engine.fetch::<f32>(gram)?[0] > 0.0 && ALLOCATIONS.load(SeqCst) > before, "the counter counts");
        Ok(())
    })
}
