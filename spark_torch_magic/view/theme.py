"""The look of the panel and the record.

Colours are mid tones and translucent greys over the page's own, so one set serves light and dark themes.
An untrusted notebook loses the style sheet, so what the record needs to stay legible is inline.
"""

BLUE, GREEN, RED, AMBER, GREY = "#3b82f6", "#2e9e4f", "#e5484d", "#c4820e", "#858585"
BORDER = "rgba(128,128,128,0.35)"
TINT = "rgba(128,128,128,0.12)"
MUTED = f"color:{GREY}"
STATE_COLOURS = {
    "starting": GREY,
    "running": BLUE,
    "finished": GREEN,
    "succeeded": GREEN,
    "failed": RED,
    "stopped": AMBER,
    "cancelled": AMBER,
}

# Classes are doubled where they must outweigh Jupyter's own rules. The record takes the page's text colour, since
# VS Code sets Jupyter's variable to near black on dark themes too, and puts only widgets on white.
_RULES = f"""
.stm.stm {{display:block; box-sizing:border-box; width:100%; margin:0; padding:8px 10px 10px;
  border:1px solid {BORDER}; border-radius:8px; color:var(--jp-ui-font-color1,inherit);
  font:13px/1.5 var(--jp-ui-font-family,system-ui,sans-serif); overflow:visible}}
.stm.stm .widget-html, .stm.stm .widget-html>.widget-html-content {{display:contents; font:inherit;
  color:inherit}}
.stm.stm .widget-box {{margin:0}}
.stm.stm pre {{margin:0; padding:0; border:0; background:none; color:inherit; overflow:visible; flex:none;
  font:12px/17px var(--jp-code-font-family,monospace); white-space:pre-wrap; overflow-wrap:anywhere;
  word-break:normal}}
.stm.stm-record {{margin-bottom:6px; color:inherit}}
.stm.stm a {{color:{BLUE}}}
.stm.stm summary {{cursor:pointer; margin-top:6px}}
.stm .stm-top {{display:flex; align-items:center; gap:6px; min-height:28px; overflow:visible}}
.stm .stm-title {{flex:1; min-width:0}}
.stm .stm-top .jupyter-button {{flex:none; width:auto; margin:0; padding:0 14px; border-radius:4px}}
.stm .stm-top .stm-chooser {{flex:none; width:210px; margin:0}}
.stm .stm-note {{white-space:pre-wrap; overflow-wrap:anywhere; border-radius:0 4px 4px 0}}
.stm .stm-stacks {{max-height:340px; overflow:auto}}
.stm .stm-charts {{margin-top:6px}}
.stm .stm-chart {{margin-right:12px; max-width:100%}}
.stm.stm .stm-chart>svg, .stm.stm .stm-chart>img {{display:block; max-width:100%; margin:0; background:none}}
.stm .stm-grid {{display:flex; flex-wrap:wrap; gap:3px; margin:6px 0}}
.stm .stm-grid>span {{width:28px; border-radius:3px; font-size:11px; line-height:20px; text-align:center}}
.stm .stm-grid>.stm-chosen {{box-shadow:inset 0 0 0 1.5px currentColor; font-weight:bold}}
.stm.stm .stm-cards {{display:grid; column-gap:8px; overflow:visible;
  grid-template-columns:repeat(auto-fit,minmax(min(100%,max(380px,34%)),1fr))}}
.stm.stm .stm-card {{display:block; min-width:0; margin:8px 0 0; border:1px solid {BORDER}; border-radius:6px;
  overflow:hidden}}
.stm.stm .stm-card.stm-culprit {{order:-1; border-color:{RED}}}
.stm .stm-head {{display:flex; gap:8px; align-items:baseline; white-space:nowrap}}
.stm .stm-where {{flex:1; min-width:0; overflow:hidden; text-overflow:ellipsis}}
.stm .stm-usage {{font-size:11px; font-variant-numeric:tabular-nums}}
.stm.stm .stm-scroll {{display:flex; flex-direction:column-reverse; overflow:auto; box-sizing:border-box}}
.stm.stm .stm-flow {{display:flex; flex-direction:column; flex:1 0 auto; overflow:visible}}
.stm.stm .widget-box.stm-log {{height:216px; padding:6px 8px; resize:vertical}}
.stm.stm .stm-gallery {{max-height:460px}}
.stm .stm-shown {{flex:none; overflow-x:auto}}
.stm.stm .stm-shown>img {{display:block; max-width:100%; max-height:400px; margin:0; background:#fff}}
.stm .stm-shown td, .stm .stm-shown th {{padding:2px 8px; border:0; text-align:right}}
.stm .stm-shown thead {{border-bottom:1px solid {BORDER}}}
.stm .stm-shown table {{border:0; border-collapse:collapse; margin:0}}
"""
STYLE_SHEET = f"<style>{' '.join(_RULES.split())}</style>"
