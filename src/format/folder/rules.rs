//! The rules, in the order in which they are applied.

use super::{
    FolderPlan, Inputs, Outcome, choice, layouts, lists, series, splits, strays, stubs,
    triage::Triage,
};
use crate::Format;

pub(crate) fn recognise(inputs: Inputs<'_>) -> Outcome<FolderPlan> {
    let mut folder = Triage::new(inputs);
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
