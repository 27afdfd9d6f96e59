// Grafana's own types, as they apply to a dashboard's JSON.
import type { Dashboard, GraphFieldConfig } from "@grafana/schema";
import type { Options as Heatmap } from "@grafana/schema/dist/esm/raw/composable/heatmap/panelcfg/x/HeatmapPanelCfg_types.gen";
import type { Options as Stat } from "@grafana/schema/dist/esm/raw/composable/stat/panelcfg/x/StatPanelCfg_types.gen";
import type { Options as Table } from "@grafana/schema/dist/esm/raw/composable/table/panelcfg/x/TablePanelCfg_types.gen";
import type { Options as TimeSeries } from "@grafana/schema/dist/esm/raw/composable/timeseries/panelcfg/x/TimeSeriesPanelCfg_types.gen";

// JSON holds an enum's value, which TypeScript does not take for the enum itself.
type Json<T> = T extends string ? `${T}` : T extends object ? { [K in keyof T]: Json<T[K]> } : T;

export type DashboardJson = Json<Dashboard>;

// The dashboard's type leaves a panel's options open. Grafana fills in the ones that are left out.
export interface PanelJson {
  heatmap: { options: Json<Partial<Heatmap>> };
  stat: { options: Json<Partial<Stat>> };
  table: { options: Json<Partial<Table>> };
  timeseries: { options: Json<Partial<TimeSeries>>; custom?: Json<GraphFieldConfig> };
}
