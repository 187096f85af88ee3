"""Colors and style sheet. The theme is dark to limit stray light in the lab."""

from typing import Literal

from PyQt6.QtGui import QColor, QPalette

WINDOW, PANEL, RAISED, LINE, TEXT, DIM = "#1f2226", "#141619", "#2b2f35", "#3a3f46", "#e3e5e8", "#98a0a8"
ACCENT, BLUE, GREEN, AMBER, RED = "#2b6cb0", "#5aa9f0", "#5fd08c", "#f0b34a", "#ff7b72"
SERIES_COLORS = (BLUE, GREEN, AMBER)
# One tuple for each of two compared runs.
GROUP_COLORS = ((BLUE, "#b5dcff", "#4fd1d9", "#a99bff"), (AMBER, "#ffe3a8", "#f08a4a", RED))

Severity = Literal["plain", "good", "warning", "error"]
SEVERITY_COLORS: dict[Severity, str] = {"plain": DIM, "good": GREEN, "warning": AMBER, "error": RED}

STYLE_SHEET = f"""
QPushButton, QToolButton#menu {{
    background: {RAISED}; border: 1px solid {LINE}; border-radius: 4px; padding: 4px 12px;
}}
QPushButton:hover, QToolButton#menu:hover {{ background: {LINE}; }}
QPushButton:focus {{ border-color: {BLUE}; }}
QPushButton:checked {{ background: {ACCENT}; }}
QPushButton:disabled {{ background: {WINDOW}; color: #666d75; }}
QPushButton#action {{ background: {ACCENT}; border-color: {ACCENT}; padding: 7px 22px; font-weight: bold; }}
QPushButton#action:hover {{ background: #3680cc; }}
QPushButton#action:focus {{ border-color: {TEXT}; }}
QPushButton#action:disabled {{ background: {RAISED}; border-color: {RAISED}; color: #777f88; }}
QToolButton#section_toggle {{ border: none; color: {DIM}; padding: 3px 0; }}
QLabel#title {{ font-size: 19px; font-weight: bold; }}
QLabel#heading {{ font-weight: bold; padding-top: 5px; }}
QLabel#reading {{ font-size: 54px; font-weight: bold; color: {GREEN}; }}
QFrame#card {{ background: {PANEL}; border-radius: 5px; }}
QWidget#navigation {{ background: {PANEL}; }}
QProgressBar {{ background: {PANEL}; border: none; border-radius: 3px; text-align: center; }}
QProgressBar::chunk {{ background: {ACCENT}; border-radius: 3px; }}
QToolTip {{ background: {RAISED}; color: {TEXT}; border: 1px solid {LINE}; padding: 4px; }}
QCheckBox::indicator {{ border: 1px solid {DIM}; border-radius: 2px; width: 12px; height: 12px; }}
QCheckBox::indicator:checked {{ background: {BLUE}; border-color: {TEXT}; }}
QCheckBox::indicator:disabled {{ background: {WINDOW}; border-color: {LINE}; }}
QCheckBox::indicator:checked:disabled {{ background: #4a5561; }}
QTabWidget::pane {{ border: none; }}
"""


def create_palette() -> QPalette:
    """Return the application's dark palette."""
    palette, role = QPalette(QColor("#33383f"), QColor(WINDOW)), QPalette.ColorRole
    background_colors = {role.Base: PANEL, role.AlternateBase: WINDOW, role.Highlight: ACCENT}
    text_colors = {role.PlaceholderText: "#777f88", role.HighlightedText: "white"}
    for color_role, color in (background_colors | text_colors).items():
        palette.setColor(color_role, QColor(color))
    for text_role in (role.Text, role.WindowText, role.ButtonText):
        palette.setColor(text_role, QColor(TEXT))
        palette.setColor(QPalette.ColorGroup.Disabled, text_role, QColor("#777f88"))
    return palette
