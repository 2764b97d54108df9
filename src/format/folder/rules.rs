//! The rules, in the order in which they are applied.

use super::{
    Plan, Sight, Step, choice, layouts, lists, series, sieve::Sieve, splits, strays, stubs,
};
use crate::Format;

pub(crate) fn recognise(sight: Sight<'_>) -> Step<Plan> {
    let mut folder = Sieve::new(sight);
    strays::leave_out_hidden(&mut folder);
    stubs::check_names(&mut folder)?;
    let found = layouts::before_the_format(&mut folder)?;
    let (format, declared) = choice::settle(&mut folder)?;
    if format == Format::Files {
        stubs::check_contents(&folder)?;
        splits::take(&mut folder, format, None)?;
    } else {
        layouts::check_shards(&folder, &found)?;
        splits::take(&mut folder, format, declared)?;
        let listed = lists::follow(&mut folder, format)?;
        series::check(&folder, &listed)?;
        series::check_pairs(&folder, format)?;
    }
    folder.into_plan(format)
}
