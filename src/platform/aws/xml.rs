//! The errors of EC2 and Auto Scaling, which come as XML.

use aws_smithy_xml::decode::{Document, ScopedDecoder, try_data};

/// Each is empty if the body has none.
pub fn code_and_message(body: &[u8]) -> (String, String) {
    let field = |name| find(&mut Document::try_from(body).ok()?.root_element().ok()?, name);
    (field("Code").unwrap_or_default(), field("Message").unwrap_or_default())
}

fn find(parent: &mut ScopedDecoder, name: &str) -> Option<String> {
    while let Some(mut element) = parent.next_tag() {
        match element.start_el().local() {
            "Errors" | "Error" => return find(&mut element, name),
            other if other == name => return Some(try_data(&mut element).ok()?.into_owned()),
            _ => {}
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_is_read_from_its_envelope() {
        let error = "<Error><Code>Denied</Code><Message>R&amp;D</Message></Error>";
        let body = format!("<Response><Errors>{error}</Errors><RequestID>1</RequestID></Response>");
        assert_eq!(code_and_message(body.as_bytes()), ("Denied".into(), "R&D".into()));
        assert_eq!(code_and_message(b"Bad Gateway"), Default::default());
    }
}
