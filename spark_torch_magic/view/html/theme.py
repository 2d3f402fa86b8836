"""The colours and style sheets of the panel and the record.

Text has the page's own colour, and marks are mid tones or translucent greys, so one set serves light and dark themes.
An untrusted notebook loses the style sheet, so what the record needs to stay legible is inline.
"""

BLUE, GREEN, RED, AMBER, GREY = "#3b82f6", "#2e9e4f", "#e5484d", "#c4820e", "#858585"
BORDER = "rgba(128,128,128,0.35)"
TINT = "rgba(128,128,128,0.12)"
MUTED = "opacity:0.78"
LOG_HEIGHT, TALL_LOG_HEIGHT = 14 * 17, 28 * 17  # In whole lines.
# Each state's colour, and a symbol for readers who cannot tell colours apart.
STATES = {
    "starting": (GREY, "\u25cb"),
    "running": (BLUE, "\u25cf"),
    "finished": (GREEN, "\u2713"),
    "succeeded": (GREEN, "\u2713"),
    "failed": (RED, "\u2715"),
    "paused": (AMBER, "\u2016"),
    "stopped": (AMBER, "\u25a0"),
    "cancelled": (AMBER, "\u25a0"),
    "pruned": (AMBER, "\u2702"),
    "best": (GREEN, "\u2605"),
}
CHIP = (
    "min-width:44px; height:22px; padding:0 3px; border-radius:3px; font-size:11px; line-height:22px; text-align:center"
)
_STICKY = "background:var(--jp-layout-color0,transparent); backdrop-filter:blur(24px); position:sticky; z-index:2"
_ELLIPSIS = "min-width:0; overflow:hidden; text-overflow:ellipsis; white-space:nowrap"


def sheet(rules: str) -> str:
    return f"<style>{' '.join(rules.split())}</style>"


# Classes are doubled where they must outweigh Jupyter's own rules. The record takes the page's text colour, since
# VS Code sets Jupyter's variable to near black on dark themes too, and puts only widgets on white. The last
# rule hides JupyterLab's error about a log browser whose kernel has gone.
STYLE_SHEET = sheet(f"""
.stm.stm {{display:block; box-sizing:border-box; width:100%; margin:0; padding:4px 10px 10px;
  border:1px solid {BORDER}; border-radius:8px; color:var(--jp-ui-font-color1,inherit);
  font:13px/1.5 var(--jp-ui-font-family,system-ui,sans-serif); overflow:visible}}
.stm.stm pre {{margin:0; padding:0; border:0; background:none; color:inherit; overflow:visible; flex:none;
  font:12px/17px var(--jp-code-font-family,monospace); white-space:pre-wrap; overflow-wrap:anywhere;
  word-break:normal}}
.stm.stm code {{padding:1px 4px; border-radius:3px; background:{TINT}; color:inherit; font-size:12px; user-select:all}}
.stm.stm pre>code {{all:unset}}
.stm.stm-record {{color:inherit}}
.jp-RenderedHTMLCommon:has(>.stm-record) {{padding-right:0}}
.stm.stm a {{color:inherit; text-decoration:underline}}
.stm.stm summary {{cursor:pointer; margin-top:6px}}
.stm.stm .stm-top {{display:flex; flex-wrap:wrap; align-items:center; gap:4px 6px; padding:4px 0; overflow:visible}}
.stm .stm-title {{display:flex; align-items:center; gap:0 10px; flex:1 1 max(100% - 370px, 220px); min-width:0;
  min-height:28px}}
.stm .stm-title>b {{flex:0 1000 auto; {_ELLIPSIS}; min-width:3em}}
.stm .stm-title>.stm-badge {{flex:none; max-width:75%}}
.stm .stm-facts {{order:1; flex:1 1 180px; min-height:28px; align-content:center}}
.stm .stm-facts>span {{white-space:nowrap}}
.stm .stm-note {{white-space:pre-wrap; overflow-wrap:anywhere; border-radius:0 4px 4px 0}}
.stm .stm-excerpt {{max-height:{17 * 20}px; overflow:auto; box-sizing:content-box}}
.stm .stm-grid {{display:flex; flex-wrap:wrap; gap:3px; margin:4px 0}}
.stm .stm-grid>span {{box-sizing:border-box; {CHIP}}}
.stm .stm-grid>.stm-chosen {{box-shadow:inset 0 0 0 1.5px currentColor; font-weight:bold}}
.stm.stm .stm-cards, .stm .stm-charts {{display:grid; column-gap:8px; overflow:visible; align-items:start;
  grid-template-columns:repeat(auto-fit,minmax(min(100%,max(380px,34%)),1fr))}}
.stm.stm .stm-card {{display:grid; grid-template-columns:minmax(0,1fr) auto; min-width:0; margin:8px 0 0;
  border:1px solid {BORDER}; border-radius:6px; overflow:hidden}}
.stm.stm .stm-card.stm-culprit {{border-color:{RED}}}
.stm.stm .stm-card.stm-wide {{grid-column:1/-1}}
.stm .stm-head {{display:flex; flex-wrap:wrap; gap:0 8px; align-items:baseline}}
.stm .stm-where {{flex:1 1 auto; overflow-wrap:anywhere}}
.stm .stm-usage {{font-size:11px; font-variant-numeric:tabular-nums}}
.stm.stm .stm-log {{grid-column:1/-1; display:flex; flex-direction:column-reverse; max-height:{LOG_HEIGHT}px;
  margin:6px 0; padding:0 8px; overflow:auto; box-sizing:content-box}}
.stm.stm .stm-tall>.stm-log, .stm.stm .stm-tall .stm-page {{max-height:{TALL_LOG_HEIGHT}px !important}}
.stm .stm-bar {{display:inline-flex; flex-wrap:wrap; align-items:center; width:100%; vertical-align:top}}
.stm .stm-bar>.stm-meter {{flex:1 0 24px; height:9px; margin:0 4px 0 8px; border-radius:2px; font-size:0;
  background:linear-gradient(90deg,{BLUE} var(--done),{BORDER} 0)}}
.stm.stm .stm-gallery {{grid-column:1/-1; display:flex; flex-direction:column; overflow:visible}}
.stm .stm-shown {{flex:none; overflow-x:auto}}
.stm.stm .stm-shown>img {{display:block; max-width:100%; max-height:400px; margin:0; background:#fff}}
.stm.stm .stm-shown>:is(p, h1, h2, h3, h4, ul, ol) {{margin:4px 0; line-height:1.4}}
.stm .stm-shown td, .stm .stm-shown th {{padding:2px 8px; border:0; text-align:right}}
.stm .stm-shown thead {{border-bottom:1px solid {BORDER}}}
.stm .stm-shown table {{border:0; border-collapse:collapse; margin:0}}
.stm .stm-charts {{column-gap:16px}}
.stm .stm-chart {{max-width:none !important; min-width:0; margin-top:10px}}
.stm .stm-chart:last-child:nth-child(odd) {{grid-column:1/-1}}
.stm .stm-caption {{display:flex; gap:6px; align-items:baseline; white-space:nowrap}}
.stm .stm-name {{{_ELLIPSIS}}}
.stm .stm-detail {{flex:none; max-width:60%; {_ELLIPSIS}}}
.stm .stm-plot {{position:relative}}
.stm.stm .stm-plot>svg, .stm.stm .stm-plot>img {{display:block; width:100%; height:126px; background:none}}
.stm .stm-hover {{position:absolute; inset:0; display:flex}}
.stm .stm-hover>i:hover {{background:rgba(128,128,128,0.25)}}
.stm .stm-hover>i:hover::after {{content:attr(data-values); position:absolute; top:0; right:0; z-index:1;
  padding:1px 6px; border-radius:3px; background:#222; color:#fff; font:11px/16px sans-serif; white-space:pre;
  pointer-events:none}}
.stm .stm-legend {{margin-top:4px; overflow-wrap:anywhere}}
.jp-OutputArea-child:has(.stm-more)
  + .jp-OutputArea-child:not(:has([data-mime-type], input, .jp-OutputArea-output .jupyter-widgets)) {{display:none}}
""")

# Only the panel needs these. JupyterLab's outputs clip their content, which would keep the header from sticking.
PANEL_SHEET = sheet(f"""
.stm.stm .widget-html, .stm.stm .widget-html>.widget-html-content {{display:contents; font:inherit; color:inherit}}
.stm.stm .widget-box:where(:not(.stm-card)) {{margin:0}}
.stm.stm .widget-box.stm-log {{margin:6px 0}}
.stm.stm .stm-flow {{display:flex; flex-direction:column; flex:1 0 auto; overflow:visible}}
.jp-OutputArea:has(.stm-live), .jp-OutputArea-child:has(.stm-live), .jp-OutputArea-output:has(.stm-live) {{
  overflow:visible !important; min-width:0}}
.stm.stm .stm-top {{top:0; {_STICKY}}}
.stm.stm .stm-drawer {{bottom:0; display:block; overflow:visible; {_STICKY}}}
.stm.stm .jupyter-button {{flex:none; width:auto; margin:0; padding:0 12px; border-radius:4px}}
.stm.stm .jupyter-button.mod-danger {{background:#c62828; color:#fff}}
.stm.stm .stm-entry {{order:2; flex:0 1 170px; width:auto; margin:0}}
.stm.stm .stm-entry>input {{width:60px; border-radius:4px}}
.stm.stm .stm-entry>input::placeholder {{color:inherit; opacity:0.78}}
.stm.stm .stm-entry>label {{width:auto}}
.stm.stm .stm-tools {{gap:4px; align-items:center; padding-right:4px; background:{TINT}}}
.stm.stm .stm-tools>.jupyter-button, .stm.stm .stm-drawer>.jupyter-button {{height:20px; padding:0 8px;
  font-size:11px; line-height:20px; background:{BORDER}; color:inherit}}
.stm.stm .stm-drawer>.jupyter-button {{position:absolute; top:5px; right:0}}
.stm.stm.stm-browser {{padding:2px 10px}}
.stm.stm.stm-browser.jupyter-widgets-disconnected {{display:none}}
.jp-OutputArea-child:has(+ .jp-OutputArea-child .stm-browser:not(.jupyter-widgets-disconnected)) .stm-more {{
  display:none}}
.stm.stm.stm-browser .stm-top {{position:static}}
.stm.stm.stm-browser .stm-tools {{flex:1 1 auto; flex-wrap:wrap; background:none}}
.stm.stm .stm-rank {{width:90px; margin:0}}
.stm.stm .stm-paging {{grid-template-columns:minmax(0,1fr)}}
.stm.stm .stm-paging>.stm-tools {{padding:0 8px 4px}}
.stm.stm .stm-paging>.widget-box.stm-log {{display:none}}
.stm.stm .stm-choice {{flex-wrap:wrap; align-items:flex-start; gap:0 8px; overflow:visible}}
.stm.stm .stm-choice>.stm-entry {{margin:1px 0 1px auto}}
.stm.stm .stm-chips {{margin:4px 0; width:auto; max-width:100%; overflow:visible}}
.stm.stm .stm-chips>div {{display:flex; flex-wrap:wrap; gap:3px}}
.stm.stm .stm-chips .jupyter-button {{{CHIP}; color:inherit}}
.stm.stm .stm-chips .jupyter-button>i {{display:none}}
""")
