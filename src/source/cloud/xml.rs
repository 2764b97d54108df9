//! Reads a store's XML event by event. A listing's pages come side by side, so parsing bounds its
//! time, and serde's is several times as slow.

use quick_xml::{Reader, escape::resolve_xml_entity, events::Event};

/// Tells `ended` the path below `root` and the text of each element as it ends. `None` if that
/// says so, or if the document has another root or is not whole.
pub(super) fn each_element(
    xml: &[u8],
    root: &str,
    mut ended: impl FnMut(&str, &str) -> Option<()>,
) -> Option<()> {
    let mut reader = Reader::from_str(str::from_utf8(xml).ok()?);
    reader.config_mut().expand_empty_elements = true;
    let (mut path, mut text) = (String::new(), String::new());
    loop {
        match reader.read_event().ok()? {
            Event::Start(element) => {
                let name = element.local_name();
                let name = str::from_utf8(name.as_ref()).ok()?;
                if !path.is_empty() {
                    path.push('/');
                } else if name != root {
                    return None;
                }
                path.push_str(name);
                text.clear();
            }
            Event::End(_) => {
                let Some(parent) = path.rfind('/') else { return Some(()) };
                ended(&path[root.len()..], &text)?;
                path.truncate(parent);
                text.clear();
            }
            Event::Text(piece) => text.push_str(&piece.xml10_content().ok()?),
            Event::CData(piece) => text.push_str(&piece.xml10_content().ok()?),
            Event::GeneralRef(name) => match name.resolve_char_ref().ok()? {
                Some(character) => text.push(character),
                None => text.push_str(resolve_xml_entity(&name.decode().ok()?)?),
            },
            Event::Eof => return None,
            _ => {}
        }
    }
}
