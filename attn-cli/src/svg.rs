//! Drawing a chart as an SVG file that needs nothing else.

use attn_spec::text::one_line;

/// What ends the first line of every chart.
pub(crate) const OPENING: &str = r#"font-family="sans-serif" font-size="12">"#;

/// Text and bars, of which the later lie on top. Places are `[x, y]` in pixels, from the top left.
#[derive(Default)]
pub(crate) struct Canvas {
    body: String,
}

impl Canvas {
    /// `words` stay text, whatever they hold. `style` is attributes, and `y` the baseline.
    pub(crate) fn text(&mut self, [x, y]: [f64; 2], style: &str, words: &str) {
        // XML has no place for control characters, nor for these two.
        let words = one_line(words).replace(['\u{fffe}', '\u{ffff}'], " ");
        let words = words.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
        self.body += &format!("<text x=\"{x:.1}\" y=\"{y}\" {style}>{words}</text>\n");
    }

    pub(crate) fn bar(&mut self, [x, y]: [f64; 2], [width, height]: [f64; 2], colour: &str) {
        self.body += &format!(
            "<rect x=\"{x}\" y=\"{y}\" width=\"{width:.1}\" height=\"{height}\" fill=\"{colour}\"/>\n"
        );
    }

    /// The file, on a white ground.
    pub(crate) fn finish(self, [width, height]: [f64; 2]) -> String {
        format!(
            "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{width}\" height=\"{height}\" \
             viewBox=\"0 0 {width} {height}\" {OPENING}\n\
             <rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n{}</svg>\n",
            self.body
        )
    }
}
