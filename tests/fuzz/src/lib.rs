//! Each parser, with the code that takes its results on trust. Whatever the bytes, nothing may panic.

mod filters;
mod frames;
mod messages;
mod pgoutput;

pub struct Target {
    pub name: &'static str,
    /// Returns whether the input was understood.
    pub run: fn(&[u8]) -> bool,
    pub examples: fn() -> Vec<Vec<u8>>,
}

pub const TARGETS: [Target; 4] = [
    Target { name: "pgoutput", run: pgoutput::run, examples: pgoutput::examples },
    Target { name: "frames", run: frames::run, examples: frames::examples },
    Target { name: "filters", run: filters::run, examples: filters::examples },
    Target { name: "messages", run: messages::run, examples: messages::examples },
];

/// Between the several messages of one input.
const APART: u8 = 0xFB;

fn pieces(input: &[u8]) -> impl Iterator<Item = &[u8]> {
    input.split(|byte| *byte == APART)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_the_fuzzer_has_found_stays_mended() {
        let found = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("findings").read_dir().unwrap();
        for path in found.map(|entry| entry.unwrap().path()) {
            let name = path.file_name().unwrap().to_str().unwrap();
            let (target, input) = (
                TARGETS.iter().find(|target| name.starts_with(target.name)).expect(name),
                std::fs::read(&path).unwrap(),
            );
            assert!(std::panic::catch_unwind(|| (target.run)(&input)).is_ok(), "{name}");
        }
    }

    #[test]
    fn examples_are_understood_and_their_mutants_do_no_harm() {
        for Target { name, run, examples } in TARGETS {
            let (examples, mut rng, mut refused) = (examples(), fastrand::Rng::with_seed(1), 0);
            assert!(examples.iter().all(|example| run(example)), "{name}");
            for _ in 0..3000 {
                let (mut input, other) = (rng.choice(&examples).unwrap().clone(), rng.choice(&examples).unwrap());
                let (at, from) = (rng.usize(..input.len()), rng.usize(..other.len()));
                let end = (at + rng.usize(..4)).min(input.len());
                input.splice(at..end, other[from..].iter().copied().take(rng.usize(..12)));
                refused += usize::from(!run(&input));
            }
            assert!((1..3000).contains(&refused), "{name}");
        }
    }
}
