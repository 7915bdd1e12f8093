//! The instance's EC2 tags.

use std::collections::BTreeMap;

use aws_smithy_xml::decode::{Document, ScopedDecoder, XmlDecodeError, try_data};

use super::query::Service;
use super::{Aws, AwsError};

#[derive(Debug, Default, PartialEq)]
struct Page {
    tags: Vec<(String, String)>,
    next_token: String,
}

impl Aws {
    pub async fn ec2_tags(&self, instance_id: &str) -> Result<BTreeMap<String, String>, AwsError> {
        let endpoint = self.config.endpoints.ec2.as_deref();
        let ec2 = Service { title: "EC2", name: "ec2", endpoint };
        let (mut tags, mut token) = (BTreeMap::new(), String::new());
        loop {
            let reply = self.query(ec2, &form(instance_id, &token)).await?;
            let page =
                Page::parse(&reply).map_err(|error| AwsError::Unreachable("EC2", error.into()))?;
            tags.extend(page.tags);
            token = page.next_token;
            if token.is_empty() {
                return Ok(tags);
            }
        }
    }
}

fn form<'a>(instance_id: &'a str, token: &'a str) -> Vec<(&'static str, &'a str)> {
    let mut form = vec![
        ("Action", "DescribeTags"),
        ("Version", "2016-11-15"),
        ("Filter.1.Name", "resource-id"),
        ("Filter.1.Value.1", instance_id),
        ("Filter.2.Name", "resource-type"),
        ("Filter.2.Value.1", "instance"),
        ("MaxResults", "100"),
    ];
    form.extend((!token.is_empty()).then_some(("NextToken", token)));
    form
}

impl Page {
    fn parse(xml: &[u8]) -> Result<Self, XmlDecodeError> {
        let mut page = Self::default();
        page.read(&mut Document::try_from(xml)?.root_element()?)?;
        Ok(page)
    }

    fn read(&mut self, parent: &mut ScopedDecoder) -> Result<(), XmlDecodeError> {
        while let Some(mut element) = parent.next_tag() {
            let name = element.start_el().local().to_owned();
            if name == "item" {
                self.tags.push(Default::default());
            }
            let field = match (name.as_str(), self.tags.last_mut()) {
                ("key", Some((key, _))) => key,
                ("value", Some((_, value))) => value,
                ("nextToken", _) => &mut self.next_token,
                ("tagSet" | "item", _) => {
                    self.read(&mut element)?;
                    continue;
                }
                _ => continue,
            };
            *field = try_data(&mut element)?.into_owned();
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tags_may_be_empty_or_escaped() {
        let xml = "<DescribeTagsResponse xmlns='http://ec2.amazonaws.com/doc/2016-11-15/'><tagSet>\
            <item><resourceId>i-1</resourceId><key>R&amp;D</key><value/></item>\
            <item><value>b</value><key>a</key></item></tagSet><nextToken>t</nextToken></DescribeTagsResponse>";
        let page = Page::parse(xml.as_bytes()).unwrap();
        let tags = vec![("R&D".into(), "".into()), ("a".into(), "b".into())];
        assert_eq!(page, Page { tags, next_token: "t".into() });
    }
}
