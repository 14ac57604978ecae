//! Runs every target on its seeds, on the inputs that once broke it, and on seeded mutations.

use std::cell::Cell;
use std::path::Path;
use std::{fs, panic, thread};

use rand::SeedableRng;
use rand::rngs::StdRng;
use sandfleet_fuzz::{TARGETS, Target, bounded, mutate};

thread_local! {
    /// tokio catches an actor's panic, so only the hook sees them all.
    static HAS_PANICKED: Cell<bool> = const { Cell::new(false) };
}

/// Whether it was accepted, or the file in which an input that fails is saved.
fn run(target: &Target, input: &[u8]) -> Result<bool, String> {
    let outcome = panic::catch_unwind(|| (target.run)(input));
    outcome.ok().filter(|_| !HAS_PANICKED.take()).ok_or_else(|| {
        let file = format!("{}/crash-{}", env!("CARGO_TARGET_TMPDIR"), target.name);
        fs::write(&file, input).expect("cargo has made the folder");
        format!("{} fails on {file}", target.name)
    })
}

fn try_target(target: &Target) -> Result<(), String> {
    let seeds = (target.seeds)();
    for seed in &seeds {
        assert!(run(target, seed)?, "{} refuses its seed {}", target.name, seed.escape_ascii());
    }
    let kept = Path::new(env!("CARGO_MANIFEST_DIR")).join("crashers").join(target.name);
    for file in fs::read_dir(kept).into_iter().flatten() {
        run(target, &file.and_then(|file| fs::read(file.path())).expect("a kept input can be read"))?;
    }
    let (mut random, mut accepted) = (StdRng::seed_from_u64(1), 0);
    for _ in 0..target.mutations {
        accepted += usize::from(run(target, &mutate(&seeds, &mut random))?);
    }
    println!("{} accepted {accepted} of {} mutations", target.name, target.mutations);
    Ok(())
}

#[test]
fn no_input_breaks_a_parser() {
    let usual = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        HAS_PANICKED.set(true);
        usual(panic);
    }));
    // A new thread has the 2 MiB of stack that the server's have.
    let threads = TARGETS.map(|target| thread::spawn(move || try_target(&target)));
    let failures: Vec<_> = threads.into_iter().filter_map(|thread| thread.join().unwrap().err()).collect();
    assert!(failures.is_empty(), "{failures:#?}");
}

#[test]
#[should_panic = "5 bytes made the parser hold"]
fn a_parser_that_believes_a_length_is_caught() {
    let list_of_four_billion = b"\xdd\xff\xff\xff\xff";
    let _ = bounded(list_of_four_billion, || rmp_serde::from_slice::<Vec<String>>(list_of_four_billion));
}
