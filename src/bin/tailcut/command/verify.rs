//! `tailcut verify`.

use std::ffi::OsString;

use super::{
    failure::{Failure, Outcome},
    options::Options,
    output,
    words::{count, number, without_secrets},
};

#[derive(clap::Args)]
pub struct Arguments {
    /// Check this dataset alone
    dataset: Option<OsString>,
}

pub fn run(Arguments { dataset }: &Arguments, options: &Options) -> Outcome {
    let cache = options.cache_on_disk()?;
    let bar = output::bar("verifying", 0, "segments");
    let verified = cache.verify(dataset.as_deref(), move |done, segments| {
        bar.set_length(segments);
        bar.set_position(done);
    })?;
    let printed = match options.json {
        true => output::json(&verified),
        false => output::print(format_args!(
            "checked {}: {} damaged",
            count(verified.checked, "record"),
            number(verified.damaged)
        )),
    };
    if let Some(dataset) = dataset.as_ref().filter(|_| verified.checked == 0) {
        let name = without_secrets(&dataset.to_string_lossy());
        output::note(format_args!("{name} is not cached; \"tailcut status\" shows what is"));
    }
    if verified.damaged > 0 {
        return Err(Failure::new(format_args!(
            "found {}, and evicted the {} in the same segments; \"tailcut warm\" fetches them again",
            count(verified.damaged, "damaged record"),
            count(verified.evicted, "record")
        )));
    }
    printed
}
